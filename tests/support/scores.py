"""An eval/ folder as `tune eval` writes it, without the wait for generation."""

import json


def write_scores(out, rows_hash="a1b2", answer="wrong", **exact_match):
    """Four rows for each model, which is named by its label."""
    (out / "eval").mkdir(parents=True, exist_ok=True)
    models = []
    for label, value in exact_match.items():
        with (out / "eval" / f"{label}.jsonl").open("w") as file:
            for line in range(4):
                correct = line >= 4 * (1 - value)
                row = {"row": f"test.csv, line {line + 2}", "prompt": [{"role": "user", "content": f"ticket {line}"}]}
                row |= {"expected": "right", "answer": "right" if correct else answer, "correct": correct}
                print(json.dumps(row | {"scores": {"exact_match": float(correct)}}), file=file)
        score = {"value": value, "low": value / 2, "high": (1 + value) / 2, "rows": 4}
        model = {"model": str(out / label), "label": label, "rows": 4, "predictions": f"{label}.jsonl"}
        models.append(model | {"scores": {"exact_match": score}})
    scores = {"format": 1, "split": "test", "rows_hash": rows_hash, "metric": "exact_match", "models": models}
    (out / "eval" / "scores.json").write_text(json.dumps(scores))
