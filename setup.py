"Hand the description and the requirements in settings.ini to setuptools."

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

config = ConfigParser()
config.read_string((Path(__file__).parent / "settings.ini").read_text(encoding="utf-8"))
settings = config["DEFAULT"]
EXTRA = "_requirements"

setup(
    description=settings["description"],
    install_requires=settings["requirements"].split(),
    extras_require={key.removesuffix(EXTRA): value.split() for key, value in settings.items() if key.endswith(EXTRA)},
)
