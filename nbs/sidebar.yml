website:
  sidebar:
    contents:
      - text: Overview
        href: index.ipynb
      - quickstart.ipynb
      - section: Tutorials
        contents:
          - tutorials/learning_rate.ipynb
          - tutorials/debugging.ipynb
          - tutorials/nans.ipynb
          - tutorials/resume.ipynb
          - tutorials/distributed.ipynb
      - section: Fault codes
        href: faults/index.ipynb
        contents:
          - faults/freezing.ipynb
          - faults/optimizer.ipynb
          - faults/devices.ipynb
          - faults/data.ipynb
          - faults/numerics.ipynb
          - faults/sweeps.ipynb
          - faults/checkpoints.ipynb
      - section: API
        href: api/all.ipynb
        contents:
          - api/callback.ipynb
          - api/sweep.ipynb
          - api/snapshot.ipynb
          - api/diagnosis.ipynb
          - api/checkpoint/callback.ipynb
          - api/findings.ipynb
      - format.ipynb
      - benchmarks.ipynb
      - limits.ipynb
      - section: Internals
        contents:
          - api/learner.ipynb
          - api/loop.ipynb
          - api/reporter.ipynb
          - api/trial.ipynb
          - api/cleanup.ipynb
          - section: Watchers
            contents: api/watchers/*.ipynb
          - section: Checks
            contents: api/checks/*.ipynb
          - section: Checkpoints
            contents:
              - api/checkpoint/saving.ipynb
              - api/checkpoint/resuming.ipynb
              - api/checkpoint/course.ipynb
              - api/checkpoint/folder.ipynb
              - api/checkpoint/identity.ipynb
              - api/checkpoint/state.ipynb
              - api/checkpoint/encoding.ipynb
          - api/marks.ipynb
          - api/graph.ipynb
          - api/optimizers.ipynb
          - api/parts.ipynb
          - api/generators.ipynb
          - api/ranks.ipynb
          - api/signals.ipynb
          - api/tensors.ipynb
          - api/upstream.ipynb
