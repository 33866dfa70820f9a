"""What Lightning's own callbacks for weight averaging do behind the loops' backs."""

from .host import Host


def has_weight_averaging(host: Host) -> bool:
    """That callback swaps weights for a validation, and its own ``on_save_checkpoint`` knows that."""
    kind = getattr(host.pl.callbacks, "WeightAveraging", None)
    return kind is not None and bool(host.callbacks_of(kind))


def is_in_last_pass_of_swa(host: Host) -> bool:
    """An epoch without backward passes, which finds BatchNorm's statistics for the averaged weights."""
    averagers = host.callbacks_of(host.pl.callbacks.StochasticWeightAveraging)
    return bool(averagers) and bool(host.loops.fit_loop._skip_backward)
