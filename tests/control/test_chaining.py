import traceback

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning_graceful import TeardownError

from support.training import At, Model, loader, make_trainer

LINKS = st.sampled_from(["plain", "context", "cause", "from None"])
HOOK_FAULTS = st.one_of(LINKS, st.sampled_from(["raise original", "from original", "raise shared", "original later"]))


def throw(error, link):
    if link == "plain":
        raise error
    try:
        raise LookupError(f"below {error}")
    except LookupError as below:
        if link == "context":
            raise error  # noqa: B904
        raise error from (below if link == "cause" else None)


def has_cycle(error, path=()):
    if error is None:
        return False
    if any(error is earlier for earlier in path):
        return True
    return any(has_cycle(link, (*path, error)) for link in {error.__cause__, error.__context__})


@pytest.mark.short
@pytest.mark.fault("OSError: (hook|shared)|TeardownError")
def test_the_original_comes_out_with_every_teardown_error():
    @settings(phases=[Phase.generate], max_examples=80, derandomize=True, deadline=None, database=None)
    @given(
        LINKS,
        st.lists(st.tuples(st.sampled_from(["on_exception", "on_train_end"]), HOOK_FAULTS), max_size=4),
        st.booleans(),
    )
    def check(link, faults, is_inside_except):
        original, shared, expected = ValueError("the original"), OSError("shared"), []

        def fail(number, fault):
            if fault == "raise original":
                raise original
            if fault == "original later":
                throw(original, "cause")
            expected.append("OSError: shared" if fault == "raise shared" else f"OSError: hook {number}")
            if fault == "raise shared":
                raise shared
            if fault == "from original":
                raise OSError(f"hook {number}") from original
            throw(OSError(f"hook {number}"), fault)

        hooks = [At(hook, lambda n=n, fault=fault: fail(n, fault)) for n, (hook, fault) in enumerate(faults)]
        trainer = make_trainer(*hooks, At("on_train_batch_start", lambda: throw(original, link)))
        with pytest.raises(ValueError) as caught:
            if not is_inside_except:
                trainer.fit(Model(), loader())
            try:
                raise KeyError("the user's own")
            except KeyError:
                trainer.fit(Model(), loader())
        printed = "".join(traceback.format_exception(caught.value))
        assert caught.value is original
        assert printed.endswith("ValueError: the original\n")
        assert all(text in printed for text in expected)
        assert printed.count("TeardownError: shutdown step 'At.on_") == len(faults)
        assert not has_cycle(original)
        if link in ("context", "cause"):
            assert str(getattr(original, f"__{link}__")) == "below the original"
        elif link == "plain" and faults and not is_inside_except:
            assert isinstance(original.__context__, TeardownError)

    check()
