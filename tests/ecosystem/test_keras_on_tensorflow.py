from support.keras_runs import assert_tests_pass, run


def test_the_layer_and_the_conversion():
    assert_tests_pass("tensorflow", "--every-case")


def test_two_replicas():
    run("tensorflow", "support.keras_replicas")
