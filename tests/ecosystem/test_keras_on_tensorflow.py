from support.keras_runs import assert_succeed, assert_tests_pass, start


def test_the_layer_and_the_conversion():
    assert_tests_pass("tensorflow")


def test_two_replicas():
    assert_succeed(start("tensorflow", "support.keras_replicas"))
