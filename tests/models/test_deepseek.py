"""DeepSeek's files as they are published. test_families.py has what every family is held to."""

import pytest
import torch

from tests.models import zoo
from tuner.errors import UserError
from tuner.models.families import architecture_of

TOKENS = torch.arange(20)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return zoo.make(tmp_path_factory.mktemp("deepseek"), *zoo.NATIVE["deepseek-v3"])


def test_its_own_code_is_not_needed_and_only_the_prediction_layer_may_follow_the_last(model, tmp_path):
    keys = {"auto_map": {"AutoModel": "modeling_deepseek.DeepseekV3Model"}, "topk_method": "noaux_tc"}
    published = zoo.with_tensors(model, tmp_path / "published", {"model.layers.2.enorm.weight": torch.ones(48)})
    zoo.edit_config(published, num_nextn_predict_layers=1, **keys)
    assert torch.equal(zoo.our_logits(published, TOKENS), zoo.our_logits(model, TOKENS))
    with pytest.raises(UserError, match=r"has model\.layers\.2\.enorm\.weight, for which its config\.json has no"):
        zoo.our_logits(zoo.edit_config(published, num_nextn_predict_layers=0), TOKENS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, "has 'softmax' for scoring_func"),
        ({"num_key_value_heads": 1}, "needs 3 for num_key_value_heads"),
        ({"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense"]}, "1 mlp_layer_types for 2 layers"),
    ],
)
def test_a_config_that_transformers_would_misread_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        architecture_of({"model_type": "deepseek_v3"} | zoo.DEEPSEEK | changes, "config.json")
