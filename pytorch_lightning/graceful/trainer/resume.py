"""Takes a ``fit`` back to the place of a snapshot.

Lightning's own restart logic guesses the place from its counters, and replays or skips work around it. Here the place
is known, so that logic is switched off and the loops are entered as if they had never been left.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

import torch

from ..snapshot import approximation
from ..snapshot.snapshot import Snapshot
from ..snapshot.stored import Header
from ..stopping.run import Run
from ..stopping.shadowing import shadowed
from .fit_data import DataState
from .fit_follower import Follower
from .fit_parts import LoopsState, counters_of
from .leftovers import end_restart
from .loggers import rewind_logs, rewound_loggers
from .resume_hooks import OwedHooks, silenced

if TYPE_CHECKING:
    from pytorch_lightning.loops.fetchers import _DataFetcher

_OF_ONE_RANK = ("attributes", "gradients", "logged values", "random generators")


class Resume:
    """Its methods are in the order in which the loops call them."""

    def __init__(
        self, run: Run, follower: Follower, checkpoint: Mapping[str, object], snapshot: Snapshot, saved_ranks: int
    ) -> None:
        self._run, self._trainer, self._follower, self._parts = run, run.trainer, follower, follower.parts
        self._fit_loop, self._epoch_loop = run.trainer.fit_loop, run.trainer.fit_loop.epoch_loop
        self._snapshot, self.place = snapshot, snapshot.place
        self._hooks = OwedHooks(run.trainer, run.lightning, checkpoint)
        self._loops, self._data = cast("LoopsState", snapshot.parts["loops"]), cast("DataState", snapshot.parts["data"])
        self._is_borrowed = run.trainer.global_rank >= saved_ranks
        self._saved_ranks = saved_ranks
        self._is_unfinished = self._is_in_first_epoch = True
        self._was_restarting = False
        self._rewound: list[object] = []
        self.notes = list(snapshot.notes)
        self._parts.data.awaited = self._data
        # Lightning loads the weights first and converts the module to its precision after, which rounds doubles.
        saved = cast("Mapping[str, torch.Tensor]", checkpoint.get("state_dict", {}))
        singles = (name for name, each in self._tensors().items() if each.dtype == torch.float32)
        self._doubles = {
            name: saved[name] for name in singles if getattr(saved.get(name), "dtype", None) == torch.float64
        }

    def _tensors(self) -> dict[str, torch.Tensor]:
        module = self._trainer.lightning_module
        return dict([*module.named_parameters(), *module.named_buffers()])

    def obstacle(self, header: Header | None, is_unfinished: bool) -> str | None:
        """Why Lightning's own resume has to serve after all. Empty if there is nothing left to train."""
        trainer, self._is_unfinished = self._trainer, is_unfinished
        batches = self._epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]
        if header is not None and (header["epoch"], header["step"], header["batches"]) != (
            trainer.current_epoch,
            trainer.global_step,
            batches,
        ):
            return "its counters were changed after it was saved"
        self._loops["should_stop"] &= is_unfinished
        is_out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        epochs = vars(self._fit_loop.epoch_progress.current)["processed"]
        is_out_of_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= epochs
        if (not is_unfinished and (is_out_of_steps or is_out_of_epochs)) or (
            trainer.should_stop and self._fit_loop._can_stop_early
        ):
            return ""
        is_cut_short = header is not None and header["is_cut_short"] and self.place == "epoch end"
        if is_cut_short and not (is_out_of_steps or self._loops["should_stop"]):
            return "a limit had cut its epoch short"
        return None

    def abandon(self) -> None:
        self._parts.data.awaited = None
        if self._fit_loop._data_fetcher is not None:  # it was started while the loaders were dormant
            iter(self._fit_loop._data_fetcher)

    def enter_fit_loop(self, world_size_before: int | None) -> None:
        trainer, data = self._trainer, self._parts.data
        self._was_restarting = self._fit_loop.restarting
        end_restart(self._fit_loop)
        for name, tensor in self._tensors().items() if self._doubles else ():
            if name in self._doubles and tensor.shape == self._doubles[name].shape:
                tensor.detach().copy_(self._doubles.pop(name))
        data.states_in_file = list(self._fit_loop._combined_loader_states_to_load)
        self._fit_loop._combined_loader_states_to_load = []
        self._fit_to_ranks(world_size_before or self._saved_ranks)
        counters = counters_of(trainer)
        for name, state in self._loops.get("counters", {}).items():
            counters[name].load_state_dict(state)
        if self.place == "batch":  # a batch that had begun is done again
            batches = self._epoch_loop.batch_progress
            batches.is_last_batch &= self._data["position"] is None
            for tracker in (batches.current, batches.total):
                vars(tracker).update(dict.fromkeys(("ready", "started"), vars(tracker)["processed"]))
        elif self.place == "epoch end":  # Lightning counts it again
            for tracker in (self._fit_loop.epoch_progress.current, self._fit_loop.epoch_progress.total):
                vars(tracker)["processed"] -= 1
        self._loops["counters"] = {name: counter.state_dict() for name, counter in counters.items()}
        # Lightning seeds the DistributedSampler of a reloaded loader with it.
        if self._loops["global_seed"] is not None and not self._is_borrowed:
            os.environ["PL_GLOBAL_SEED"] = self._loops["global_seed"]

    def _fit_to_ranks(self, before: int) -> None:
        self._parts.data.world_size_before = before
        if before != self._trainer.world_size:
            self.notes.append(f"the world size was {before} and is now {self._trainer.world_size}")
        # All ranks must have the same logged values, or they would wait for each other's totals.
        for name in (
            _OF_ONE_RANK if self._is_borrowed else ("logged values",) * (self._saved_ranks != self._trainer.world_size)
        ):
            self._snapshot.parts.pop(name, None)
        for stage in (self._data["train"], self._data["validation"]) if self._is_borrowed else ():
            stage["loaders"] = list(map(approximation.borrowed, stage["loaders"]))
            stage["build"] = stage["build"] and {"epoch": stage["build"]["epoch"], "belongings": {}}

    @contextmanager
    def starting_training(self) -> Iterator[None]:
        """``on_train_start`` sees what it would in stock: Lightning's restart flag, and an ending epoch as over."""
        epochs, ended = vars(self._fit_loop.epoch_progress.current), int(self.place == "epoch end")
        will_validate = self._epoch_loop._should_check_val_epoch()  # or its loaders would be built an epoch early
        epochs["processed"] += ended
        self._fit_loop._restarting = self._was_restarting
        try:
            with shadowed(self._epoch_loop, "_should_check_val_epoch", partial(bool, will_validate)):
                yield
        finally:
            self._fit_loop._restarting = False
            epochs["processed"] -= ended

    @property
    def has_work_left(self) -> bool:
        """The last step is not the end of the work, if its validation or its epoch's end has yet to come."""
        return (
            self._is_unfinished
            and self.place not in ("epoch", "loaders")
            and (self.place != "batch" or self._data["position"] is None)
        )

    def continue_run(self, header: Header) -> None:
        """Its logs and files go on too."""
        rewind_logs(self._trainer, header["logs"])
        self._rewound = rewound_loggers(self._trainer, header["logs"])
        self._hooks.owes_last_file = True

    def enter_epoch(self) -> None:
        """In the place of the start of the epoch, or before it if that is what comes next."""
        trainer, parts = self._trainer, self._parts.all
        self._parts.data.rebuild(self._data)
        if self.place == "epoch":
            return self._load_all()
        if self.place != "epoch end":
            self._snapshot.load({name: parts[name] for name in ("modes", "attributes")}, [])
            for loader in self._fit_loop._combined_loader.flattened:  # type: ignore[union-attr]
                self._run.lightning.fabric.utilities.data._set_sampler_epoch(loader, trainer.current_epoch)
            self._hooks.start_epoch_again()
            before, now = self._loops["accumulate_grad_batches"], trainer.accumulate_grad_batches
            self.notes += [f"accumulate_grad_batches was {before} and is now {now}"] * (before != now)
        return None

    def enter_batches(self, fetcher: "_DataFetcher", start_loaders: Callable[[], None]) -> None:
        """The epoch loop has just set its counters to zero, and is about to call ``start_loaders``."""
        if self.place != "loaders":
            start_loaders()  # while they are dormant, for what else it sets up
        self._load_all()
        if self.place != "loaders" and self._data["position"] is None:
            self._epoch_loop.batch_progress.is_last_batch = True

    def _load_all(self) -> None:
        parts = dict(self._parts.all)
        self._snapshot.load({"loops": parts.pop("loops")}, self.notes)
        # Not guarded: what fails here is the user's loader, and training could not go on either.
        parts.pop("data").load_state_dict(self._data, self.notes)
        self._snapshot.load(parts, self.notes)

    def finish_batch(self, fetcher: "_DataFetcher", report: Callable[[], None]) -> None:
        """Does what was left of the batch. ``report`` comes first, but may still learn what cannot be done."""
        trainer, loop, call = self._trainer, self._epoch_loop, self._run.lightning.pl.trainer.call
        if self.place == "batch end":
            with self._hooks.only_after(self._snapshot.saver, hook := "on_train_batch_end", self.notes):
                report()
                trainer._logger_connector._first_loop_iter = loop.batch_idx == 0
                call._call_callback_hooks(trainer, hook, None, None, loop.batch_idx)
                call._call_lightning_module_hook(trainer, hook, None, None, loop.batch_idx)
            trainer._logger_connector.on_batch_end()
            loop.batch_progress.increment_completed()
            with self._not_logged_twice():
                trainer._logger_connector.update_train_step_metrics()
            return loop.on_advance_end(fetcher)
        report()
        if self.place == "validation":
            if getattr(trainer, "_val_check_time_interval", None) is not None:
                vars(trainer)["_last_val_time"] = -math.inf
            loop.on_advance_end(fetcher)
        elif self.place == "validation end":
            trainer._logger_connector._first_loop_iter = loop.batch_idx == 0
            with (
                shadowed(loop, "_should_check_val_fx", lambda _: True),
                shadowed(trainer.lightning_module, "on_validation_model_zero_grad", None),
                shadowed(loop.val_loop, "run", self._finish_validation),
            ):
                loop.on_advance_end(fetcher)
        return None

    def _finish_validation(self) -> None:
        loop, module = self._epoch_loop.val_loop, self._trainer.lightning_module
        self._trainer._logger_connector._first_loop_iter = None
        loop._module_mode.capture(module)
        module.eval()
        with (
            self._follower.before("validation"),  # for a save in the rest of the hook
            self._hooks.only_after(self._snapshot.saver, "on_validation_end", self.notes),
            torch.no_grad(),
        ):
            loop._on_evaluation_end()
        loop._on_evaluation_model_train()

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        is_first, self._is_in_first_epoch = self._is_in_first_epoch, False
        has_no_batch_left = self.place not in ("epoch", "loaders") and self._data["position"] is None
        with ExitStack() as undo:
            if is_first and self.place == "epoch end":
                undo.enter_context(self._hooks.only_after(self._snapshot.saver, "on_train_epoch_end", self.notes))
                undo.enter_context(self._not_logged_twice())
            elif is_first and has_no_batch_left and not self._parts.attributes.is_whole:
                # A list of step outputs that could not be restored would be empty, and crash the hook.
                undo.enter_context(self._hooks.only_after(None, "on_train_epoch_end", self.notes))
            yield

    def _not_logged_twice(self) -> AbstractContextManager[None]:
        """The saved run has most likely logged the row that follows a save. Only a log that was rewound lacks it."""
        loggers = [each for each in self._trainer.loggers if not any(each is other for other in self._rewound)]
        return silenced(loggers if self._snapshot.saver is not None else ())
