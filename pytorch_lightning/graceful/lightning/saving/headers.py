"""Makes the header of each of a run's checkpoints, of plain types whatever the Trainer was given."""

import os
import time
import uuid
from collections.abc import Callable

from ...storage import slurm
from ...storage.header import Header, Identity, Occasion
from ...storage.plan import FitKind, ResumePlan
from ..internals.checkpointing import TrainerFiles
from ..run import Run
from .progress import FitProgress

# Above all that an earlier life may have saved after the file that this one goes on from.
_SERIAL_GAP = 100


class Headers:
    def __init__(
        self, run: Run, files: TrainerFiles, progress: FitProgress, settings: Callable[[], dict[str, str]]
    ) -> None:
        self._run, self._files, self._progress, self._settings = run, files, progress, settings
        self._identity: Identity | None = None
        self.run_id, self._serial = "", 0

    def begin(self, plan: ResumePlan, identity: Identity | None) -> None:
        """On all ranks at once."""
        self._identity = identity
        if plan.kind is FitKind.CONTINUATION and plan.header is not None:
            self.run_id = plan.header["run"]
            self._serial = max(plan.header["serial"], plan.record.serial if plan.record else 0) + _SERIAL_GAP
            if identity is not None and plan.header["identity"]["call"] is not None:
                self._identity = identity.copy()
                self._identity["seed"] = plan.header["identity"]["seed"]  # its generators stay the run's
        else:
            self.run_id = self._run.trainer.strategy.broadcast(uuid.uuid4().hex[:12])

    def make(self, occasion: Occasion, path: str = "", *, is_mid_step: bool = False, is_finite: bool = True) -> Header:
        if self._identity is None:
            raise LookupError("the run's identity is not known")
        trainer, loops = self._run.trainer, self._run.host.loops
        self._serial += 1
        return Header(
            run=self.run_id,
            identity=self._identity,
            job=slurm.current_job(),
            names=self._files.name_digests(),
            name=os.path.basename(path),
            occasion=occasion,
            saved_at=time.time(),
            serial=self._serial,
            epoch=int(trainer.current_epoch),
            step=int(trainer.global_step),
            batches=int(loops.batches_done),
            world_size=int(trainer.world_size),
            limits=self._progress.limits,
            settings=self._settings(),
            is_at_limit=self._progress.is_at_limit,
            is_cut_short=bool(loops.is_cut_short),
            is_late=self._progress.is_late,
            is_mid_step=is_mid_step,
            is_finite=is_finite,
            marks_ordinary_files=self._run.settings.exact_resume,
            logs=[],
            format_2_directory=None,
        )
