"""Every front end takes each row of the table of options."""

import inspect

import numpy as np
import pytest

import bnorm
import bnorm.torch as bt
from bnorm.core import options
from bnorm.graph import Tape

FRONT_ENDS = [bnorm.forward, bnorm.BatchNorm, bt.batch_norm, bt.BatchNorm2d, Tape.batch_norm]


@pytest.mark.parametrize("name", options.KEYWORDS)
@pytest.mark.parametrize("function", FRONT_ENDS, ids=lambda f: f.__qualname__)
def test_it_is_a_keyword_with_its_default(function, name):
    assert inspect.signature(function).parameters[name].default == options.DEFAULTS[name]


@pytest.mark.parametrize("name", options.KEYWORDS)
def test_a_bad_value_and_a_misspelled_name_are_refused(name):
    x = np.ones((2, 3))
    with pytest.raises(TypeError, match=f"^{name} "):
        bnorm.forward(x, training=True, **{name: b"yes"})
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}s'"):
        bnorm.forward(x, training=True, **{f"{name}s": True})
