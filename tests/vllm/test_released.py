from released import lost


def test_no_released_setting_or_metric_is_lost():
    assert lost("vllm") == []
