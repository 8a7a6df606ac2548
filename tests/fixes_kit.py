"Following a fix as a user would, and judging whether the learner then learns."

import fastai.tabular.all


def follow(fix, learn):
    "Run `fix` in a notebook that has imported fastai."
    exec(fix, vars(fastai.tabular.all) | {"learn": learn})


def learns(learn, epochs=5, lr=None):
    "Whether a fit takes a fifth or more off the validation loss."
    before = learn.validate()[0]
    learn.fit(epochs, lr)
    return learn.validate()[0] < 0.8 * before
