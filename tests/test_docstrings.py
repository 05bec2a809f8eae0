"""What `help()` and an editor show of the public names."""

import inspect

import pytest

import vlm_pipeline as vp
from vlm_pipeline.answers import Stream
from vlm_pipeline.conversation import Conversation
from vlm_pipeline.tasks.read.transcript import Transcript

PUBLIC = [*(getattr(vp, name) for name in vp.__all__), Conversation, Stream, Transcript]
METHODS = [
    member.fget if isinstance(member, property) else member
    for each in filter(inspect.isclass, PUBLIC)
    if not issubclass(each, Exception)
    for name, member in vars(each).items()
    if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
]
CALLED_BY_USERS = [vp.Index, *filter(inspect.isfunction, PUBLIC), *METHODS]


@pytest.mark.parametrize("thing", [*PUBLIC, *METHODS], ids=lambda thing: thing.__qualname__)
def test_it_has_a_docstring_that_explains_each_argument(thing):
    assert thing.__doc__ and not thing.__doc__.startswith(f"{thing.__name__}(")  # a dataclass makes that one itself
    arguments = inspect.signature(thing).parameters.keys() - {"self"} if thing in CALLED_BY_USERS else ()
    assert [name for name in arguments if f"{name}: " not in thing.__doc__] == []
