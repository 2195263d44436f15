"""A stand-in for the model, whose turns a test has written."""

from tokenizers import Tokenizer

from tuner.generation.request import ActiveRequest


def scripted(folder, turns, asked=None):
    """In place of `generate`, for one request at a time. Each prompt's tokens are added to `asked`."""
    tokenizer, script = Tokenizer.from_file(str(folder / "tokenizer.json")), iter(turns)

    def generate(stages, requests, *args, **kwargs):
        active = ActiveRequest(*requests)
        if asked is not None:
            asked.append(list(active.tokens))
        for token in tokenizer.encode(next(script)).ids:
            if not active.done:
                active.add(token, -1.0)
        return [active.completion]

    return generate
