"""Installs transroad outside the checkout, and runs the README's first example in an empty folder.

It does so from a wheel and from a git URL, into the virtual environment that is given.
"""

import argparse
import os
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[2]
IS_TYPED = (
    "import importlib.resources as r; assert r.files('transroad').joinpath('py.typed').is_file()"
)


def first_run(scripts):
    section = (ROOT / "README.md").read_text().partition("## A first run")[2]
    python, shell = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    with TemporaryDirectory() as folder, TemporaryDirectory() as cache:
        settings = {"PATH": f"{scripts}:/usr/bin:/bin", "TRANSROAD_CACHE_DIR": cache}
        for command in (["python", "-c", python], ["sh", "-ec", shell], ["python", "-c", IS_TYPED]):
            subprocess.run(command, cwd=folder, env=settings, check=True, stdout=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--without-triton", action="store_true", help="as on macOS")
    arguments = parser.parse_args()
    scripts, url = arguments.environment.resolve() / "bin", f"git+{ROOT.as_uri()}"

    def pip(*words):
        subprocess.run([scripts / "pip", "--quiet", *words], cwd=os.sep, check=True)

    with TemporaryDirectory() as wheels:
        pip("wheel", "--no-deps", "--wheel-dir", wheels, url)
        for source in (*Path(wheels).glob("*.whl"), url):
            pip("uninstall", "--yes", "transroad")
            pip("install", source)
            if arguments.without_triton:
                pip("uninstall", "--yes", "triton")
            first_run(scripts)
            print(f"{source} works", flush=True)


if __name__ == "__main__":
    main()
