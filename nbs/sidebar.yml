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
          - tutorials/cleaning.ipynb
          - tutorials/review.ipynb
          - tutorials/nans.ipynb
          - tutorials/recovery.ipynb
          - tutorials/resume.ipynb
          - tutorials/server.ipynb
          - tutorials/distributed.ipynb
      - auto: faults
      - auto: reference
      - format.ipynb
      - benchmarks.ipynb
      - scorecard.ipynb
      - limits.ipynb
      - section: Source
        contents: core/**
