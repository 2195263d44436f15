"""Round a model's linear layers to 4 or 8 bits with torchao, as the `qat` keys say.

    tune run quantize --config runs/smollm2_135m_qat/config.yaml
    tune run quantize model.path=MODEL output_dir=FOLDER qat.weight_bits=8

It writes OUTPUT_DIR/quantized, a Hugging Face folder. A model trained with `qat` then computes as it did there.
"""

import tuner


def main(cfg: tuner.Config) -> None:
    # Under the config of a finished run, this is the run's export and not the model that it started from.
    source = tuner.find_model(tuner.latest_model(cfg))
    tuner.export_quantized(source, cfg)
