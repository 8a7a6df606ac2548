"Write pickles-1.pkl. It was run on commit d2dfcb7, and the file is never written again."

import math
import pickle
from pathlib import Path

from fastai.test_utils import synth_learner

from fastai_guard import CheckpointCB, GuardCB, GuardError, GuardWarning

guard = GuardCB(max_bad_batches=3, ignore="all-frozen")
learn = synth_learner()
learn.dls.train_ds.tensors[0][7] = math.nan
learn.fit(1, cbs=guard)
things = {
    "finding": guard.findings[0],
    "error": GuardError(guard.findings),
    "warning": GuardWarning(guard.findings[0]),
    "report": synth_learner(n_trn=0).diagnose(),
    "guard": guard,
    "checkpoint": CheckpointCB("run", every_steps=3, keep=1),
}
Path(__file__).with_name("pickles-1.pkl").write_bytes(pickle.dumps(things))
