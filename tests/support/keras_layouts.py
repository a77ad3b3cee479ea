"""The parts of Keras' configs, for files of versions and systems that the tests cannot run."""

KERAS_NAMES = ("gamma", "beta", "moving_mean", "moving_variance")


def layer_of(kind, name, **config):
    return {"class_name": kind, "config": {"name": name, **config}}


def norm_of(name, **config):
    usual = {"axis": -1, "momentum": 0.9, "epsilon": 0.25, "center": True, "scale": True}
    return layer_of("BatchNormalization", name, **usual | config)


def model_of(name, layers):
    return layer_of("Sequential", name, layers=layers)
