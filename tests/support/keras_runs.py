"""Running the tests of Keras on another back end, of which a process can have only one."""

from support import warm


def run(backend, *arguments):
    warm.run("-m", *arguments, KERAS_BACKEND=backend, GLOO_SOCKET_IFNAME="lo")


def assert_tests_pass(backend, *options):
    files = [f"keras/test_{name}.py" for name in ("accuracy", "layer", "conversion")]
    run(backend, "pytest", "-q", "-p", "no:cacheprovider", *options, *files)
