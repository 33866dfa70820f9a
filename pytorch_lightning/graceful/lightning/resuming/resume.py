"""Takes a ``fit`` back to the place of a snapshot.

Lightning's own restart logic guesses the place from its counters, and replays or skips work around it. Here the place
is known, so that logic is switched off and the loops are entered as if they had never been left.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import cast

import torch

from ...base.log import swallowing
from ...state.changes import Kind
from ...state.comparison import ScriptComparison
from ...state.data import adapting
from ...state.snapshot import Snapshot
from ...storage.header import Header
from ..following import failure
from ..following.attributes import AttributesState
from ..following.components import LoopsState
from ..following.data import DataState
from ..following.follower import Follower
from ..internals.reentry import Reentry
from ..internals.scopes import model_roots
from ..run import Run
from .data_fitting import DataFitting
from .owed_hooks import OwedHooks, silenced
from .reconciling import Reconciliation, announce_reseeded

_GENERATOR_KINDS = (Kind.GENERATOR, Kind.STAMP)


class Resume:
    """Its methods are in the order in which the loops call them."""

    def __init__(
        self,
        run: Run,
        follower: Follower,
        checkpoint: Mapping[str, object],
        snapshot: Snapshot,
        saved_ranks: int,
        is_continuation: bool,
    ) -> None:
        """Before Lightning restores the module."""
        self._is_continuation, self._host = is_continuation, run.host
        if not is_continuation:
            snapshot = snapshot.public(follower.parts.all)
        self._trainer, self._follower, self._parts = run.trainer, follower, follower.parts
        self._loops, self._reentry = run.host.loops, Reentry(run.host)
        self._snapshot, self.place = snapshot, snapshot.place
        self._hooks = OwedHooks(run.host, checkpoint)
        self._peers, self._failure = run.peers, cast("failure.FailureState | None", snapshot.parts.get(failure.NAME))
        self._arguments = failure.arguments_of(self._failure)
        if self._failure is not None and self.place in failure.HOOKS:
            hook, finished = failure.HOOKS[self.place], self._failure["finished"]
            self._hooks.resume_after(hook, finished, has_batch=self._arguments is not None)
        self._saved = cast("LoopsState", snapshot.parts["loops"])
        self._data = cast("DataState", snapshot.parts["data"])
        rank = run.trainer.global_rank
        owner = rank % saved_ranks
        self._is_borrowed = rank != (owner if self._failure is None else self._failure.get("rank", owner))
        self._saved_ranks = saved_ranks
        self._is_unfinished = self._is_in_first_epoch = True
        self._rewound: list[object] = []
        self.notes = list(snapshot.notes)
        self._parts.data.await_resume(self._data)
        self._reconciliation = Reconciliation(self._parts, snapshot)
        self._has_same_seed = self._saved["global_seed"] is not None and self._saved["global_seed"] == os.environ.get(
            "PL_GLOBAL_SEED"
        )
        self._fitting = DataFitting(run.host, self._parts.data, checkpoint)
        self._world_size_before = saved_ranks
        # Lightning loads the weights first and converts the module to its precision after, which rounds doubles.
        saved = cast("Mapping[str, torch.Tensor]", checkpoint.get("state_dict", {}))
        singles = (name for name, each in self._tensors().items() if each.dtype == torch.float32)
        self._doubles = {
            name: saved[name] for name in singles if getattr(saved.get(name), "dtype", None) == torch.float64
        }

    def _tensors(self) -> dict[str, torch.Tensor]:
        module = self._trainer.lightning_module
        return dict([*module.named_parameters(), *module.named_buffers()])

    def after_loading(self) -> None:
        """Lightning has restored the module and the callbacks, and has called no start hook yet."""
        with swallowing("copy the loaded weights"):
            self._hooks.note_loaded_weights()

    def obstacle(self, header: Header | None, is_unfinished: bool) -> str | None:
        """Why Lightning's own resume has to serve after all. Empty if there is nothing left to train."""
        trainer, loops, self._is_unfinished = self._trainer, self._loops, is_unfinished
        counted = (trainer.current_epoch, trainer.global_step, loops.batches_done)
        if header is not None and (header["epoch"], header["step"], header["batches"]) != counted:
            return "its counters were changed after it was saved"
        self._saved["should_stop"] &= is_unfinished
        if (not is_unfinished and (loops.is_out_of_steps or loops.is_out_of_epochs)) or loops.is_stopping_early:
            return ""
        is_cut_short = header is not None and header["is_cut_short"] and self.place == "epoch end"
        if is_cut_short and not (loops.is_out_of_steps or self._saved["should_stop"]):
            return "a limit had cut its epoch short"
        return None

    def abandon(self) -> None:
        self._hooks.drop_copies()
        self._parts.data.await_resume(None)
        self._parts.data.loaders.start_over()  # their pass was begun while they were dormant

    def enter_fit_loop(self, world_size_before: int | None) -> None:
        self._reentry.take_over()
        for name, tensor in self._tensors().items():
            if name in self._doubles and tensor.shape == self._doubles[name].shape:
                tensor.detach().copy_(self._doubles.pop(name))
        self._fitting.take_states_in_file()
        self._fit_to_ranks(world_size_before or self._saved_ranks)
        self._loops.load_counters(self._saved.get("counters", {}))
        if self.place == "batch":  # a batch that had begun is done again
            self._reentry.take_back_begun_batch(is_within_epoch=self._data["position"] is not None)
        elif self.place == "epoch end":  # Lightning counts it again
            self._reentry.take_back_epoch_end()
        self._saved["counters"] = self._loops.counters()
        # Lightning seeds the DistributedSampler of a reloaded loader with it.
        if self._saved["global_seed"] is not None and self._is_continuation and not self._is_borrowed:
            os.environ["PL_GLOBAL_SEED"] = self._saved["global_seed"]

    def _fit_to_ranks(self, before: int) -> None:
        self._world_size_before = before
        if before != self._trainer.world_size:
            self.notes.append(f"the world size was {before} and is now {self._trainer.world_size}")
        # A survivor's file may go on with the epoch's end, whose hooks would fail without totals and step outputs.
        is_survivors = self._failure is not None and self._saved_ranks == 1
        if self._saved_ranks != self._trainer.world_size and not is_survivors:
            # All ranks must have the same logged values, or they would wait for each other's totals.
            self._snapshot.parts.pop("logged values", None)
        if not self._is_borrowed:
            return
        for name, part in self._parts.all.items():
            if part.is_of_one_rank and not (is_survivors and name in ("logged values", "attributes")):
                self._snapshot.parts.pop(name, None)
        if (attributes := cast("AttributesState | None", self._snapshot.parts.get("attributes"))) is not None:
            changes = attributes["changes"].items()
            attributes["changes"] = {path: each for path, each in changes if each.kind not in _GENERATOR_KINDS}
        for stage in (self._data["train"], self._data["validation"]):
            stage["loaders"] = list(map(adapting.borrowed, stage["loaders"]))
            stage["build"] = stage["build"] and {"epoch": stage["build"]["epoch"], "changes": {}}

    @cached_property
    def _script(self) -> ScriptComparison:
        return self._reconciliation.compare(
            is_continuation=self._is_continuation,
            is_from_finished_run=not self._is_unfinished,
            has_same_seed=self._has_same_seed,
        )

    def starting_training(self) -> AbstractContextManager[None]:
        return self._reentry.as_in_stock(has_epoch_ended=self.place == "epoch end")

    @property
    def has_work_left(self) -> bool:
        """The last step is not the end of the work, if its validation or its epoch's end has yet to come."""
        return (
            self._is_unfinished
            and self.place not in ("epoch", "loaders")
            and (self.place != "batch" or self._data["position"] is None)
        )

    def continue_run(self, rewound_loggers: list[object]) -> None:
        """The run's files go on too, and these loggers have been taken back to the checkpoint."""
        self._rewound = rewound_loggers
        self._hooks.owe_last_file()

    def enter_epoch(self) -> None:
        """In the place of the start of the epoch, or before it if that is what comes next."""
        trainer, parts = self._trainer, self._parts.all
        self._reconciliation.apply(self._script, self.notes)
        is_swapped = self._hooks.are_weights_swapped()
        self._parts.data.rebuild(self._data)
        if self.place not in ("epoch", "epoch end"):
            # A hook that swaps the weights back needs what its start hook has put aside.
            self._snapshot.load(
                {name: parts[name] for name in (["modes"] if is_swapped else ["modes", "attributes"])}, []
            )
            self._parts.data.loaders.tell_samplers_the_epoch()
            self._hooks.start_epoch_again(self.notes, is_swapped=is_swapped)
            before, now = self._saved["accumulate_grad_batches"], trainer.accumulate_grad_batches
            if before != now:
                self.notes.append(f"accumulate_grad_batches was {before} and is now {now}")
        if is_swapped and self._is_continuation:
            self._hooks.undo_swap_at_start()
        if self.place == "epoch":
            self._load_all()

    def enter_batches(self, start_loaders: Callable[[], None]) -> None:
        """The epoch loop has just set its counters to zero, and is about to call ``start_loaders``."""
        if self.place != "loaders":
            start_loaders()  # while they are dormant, for what else it sets up
        self._load_all()
        if self.place != "loaders" and self._data["position"] is None:
            self._reentry.skip_to_epoch_end()

    def _load_all(self) -> None:
        parts = dict(self._parts.all)
        self._snapshot.load({"loops": parts.pop("loops")}, self.notes)
        # Not guarded: what fails here is the user's loader, and training could not go on either.
        fitted = self._fitting.fit(self._data, self._script, self._world_size_before, self.notes)
        parts.pop("data").load_state_dict(fitted, self.notes)
        self._snapshot.load(parts, self.notes)
        announce_reseeded(self._script)
        self._hooks.drop_copies()
        self._snapshot.parts.clear()

    def _incomplete(self) -> set[int]:
        """The ids of the receivers of hooks that have lost some state."""
        roots = model_roots(self._trainer, self._host.lightning)
        return {id(roots[str(path[0])]) for path in self._parts.attributes.lost if path[0] in roots}

    def finish_batch(self, report: Callable[[], None]) -> None:
        """Does what was left of the batch. ``report`` comes first, but may still learn what cannot be done."""
        # After an error, each rank may have a different part of it left.
        with nullcontext() if self._failure is None else self._peers.apart():
            self._failure = None
            self._finish_batch(report)

    def _finish_batch(self, report: Callable[[], None]) -> None:
        if self.place == "batch end":
            arguments, self._arguments = self._arguments or (None, None), None
            return self._reentry.finish_batch(self._ending_batch(report), self._not_logged_twice(), arguments)
        report()
        if self.place == "validation":
            self._reentry.validate_again()
        elif self.place == "validation end":
            self._reentry.finish_validation(self._ending_validation())
        return None

    @contextmanager
    def _ending_batch(self, report: Callable[[], None]) -> Iterator[None]:
        with self._hooks.only_after(self._snapshot.saver, "on_train_batch_end", self._incomplete(), self.notes):
            report()
            yield

    @contextmanager
    def _ending_validation(self) -> Iterator[None]:
        with (
            self._follower.before("validation"),  # for a save in the rest of the hook
            self._hooks.only_after(self._snapshot.saver, "on_validation_end", self._incomplete(), self.notes),
        ):
            yield

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        is_first, self._is_in_first_epoch = self._is_in_first_epoch, False
        has_no_batch_left = self.place not in ("epoch", "loaders") and self._data["position"] is None
        self._reentry.arrive_at_epoch_end()
        with ExitStack() as undo:
            if is_first and self.place == "epoch end":
                undo.enter_context(
                    self._hooks.only_after(self._snapshot.saver, "on_train_epoch_end", self._incomplete(), self.notes)
                )
                undo.enter_context(self._not_logged_twice())
            elif is_first and has_no_batch_left and self._would_fail_at_epoch_end():
                # A list of step outputs that could not be restored would be empty, and crash the hook.
                # The callbacks that monitor what it logs would fail too.
                undo.enter_context(self._hooks.only_after(None, "on_train_epoch_end", self._incomplete(), self.notes))
            yield

    def _would_fail_at_epoch_end(self) -> bool:
        hook, incomplete = "on_train_epoch_end", self._incomplete()
        receivers = (each for each in self._host.receivers_of(hook) if id(each) in incomplete)
        return self._reconciliation.has_lost_metrics or any(self._host.implements(each, hook) for each in receivers)

    def _not_logged_twice(self) -> AbstractContextManager[None]:
        """The saved run has most likely logged the row that follows a save. Only a log that was rewound lacks it."""
        loggers = [each for each in self._trainer.loggers if not any(each is other for other in self._rewound)]
        return silenced(loggers if self._snapshot.saver is not None else ())
