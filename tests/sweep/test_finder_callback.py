"On a guarded learner, a fit with fastai's `LRFinder` among its callbacks is a sweep."

import pytest
from fastai.callback.schedule import LRFinder
from kit import codes, differing, make, raise_once, regression, weights


def test_it_gives_the_model_back_after_a_blow_up(tmp_path):
    learn = make(**regression())
    before = weights(learn)
    learn.fit(20, cbs=LRFinder(end_lr=1e4, stop_div=False))
    assert not differing(before, weights(learn)) and not codes(learn) and not list(tmp_path.glob("models/*"))


@pytest.mark.parametrize("epochs, options", [(2, {}), (13, {}), (13, dict(wd=0.3))])
def test_it_leaves_stock_fastais_curve_in_the_recorder(epochs, options):
    def curve(guard):
        learn = make(guard=guard)
        learn.fit(epochs, cbs=LRFinder(end_lr=100), **options)
        return learn.recorder.lrs, [float(loss) for loss in learn.recorder.losses]

    assert curve(guard=True) == curve(guard=False)


def test_it_may_be_the_class_or_on_the_learner():
    for learn, cbs in (make(), LRFinder), (make(cbs=[LRFinder()]), None):
        before = weights(learn)
        learn.fit(1, cbs=cbs)
        assert len(learn.recorder.lrs) == 8 and learn.opt and not differing(before, weights(learn))


def test_a_subclass_keeps_its_behaviour():
    class Constant(LRFinder):
        def before_batch(self):
            self.opt.set_hyper("lr", 0.5)

    learn = make()
    learn.fit(1, cbs=Constant())
    assert learn.recorder.lrs == [0.5] * 8


def test_ctrl_c_gives_the_model_back():
    learn = make()
    before = weights(learn)
    with pytest.raises(KeyboardInterrupt):
        learn.fit(2, cbs=[LRFinder(1e-2), raise_once("after_step", 5, KeyboardInterrupt())])
    assert not differing(before, weights(learn)) and "lr_finder" not in vars(learn)
