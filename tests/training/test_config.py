import pytest

from ccformer.common.errors import UserError
from ccformer.training.config import TrainingConfig


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"widht": "8"}, "no setting 'widht'"),
        ({"counter_count": "8"}, "no setting 'counter_count'"),
        ({"width": "30"}, "multiple of heads"),
        ({"heads": "0"}, "heads"),
        ({"history": "-4"}, "history"),
        ({"mixing": "soup"}, "mixing"),
        ({"epochs": 0}, "epochs"),
        ({"learning_rate": "nan"}, "learning_rate"),
        ({"model": "gpt"}, "not one of ccformer"),
        ({"preset": "huge"}, "not one of small"),
    ],
)
def test_invalid_override_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        TrainingConfig().apply_overrides(overrides)


def test_overrides_are_parsed_from_strings():
    overrides = {"recency_bias": "false", "preset": "standard", "kernel": "4"}
    config = TrainingConfig().apply_overrides(overrides).build_model_config()
    assert (config.recency_bias, config.width, config.kernel) == (False, 128, 4)
