"""Finds programs, and installs the missing ones."""

import os
import shutil
from pathlib import Path

from .shell import Failure, run, say

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardkeep"
KUBERNETES = "1.34"

# Program: its conda-forge package, and its makers' instructions.
CLIENTS = {
    "actionlint": ("actionlint", "https://github.com/rhysd/actionlint"),
    "helm": ("kubernetes-helm", "https://helm.sh/docs/intro/install/"),
    "kind": ("kubernetes-kind", "https://kind.sigs.k8s.io/docs/user/quick-start/"),
    "kubectl": (f"kubernetes-client={KUBERNETES}", "https://kubernetes.io/docs/tasks/tools/"),
}
MICROMAMBA = "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"


class NoInstaller(Failure):
    """A program is missing, and so is what would fetch it."""


def client(name: str) -> Path:
    """The user's own, else ours."""
    if found := shutil.which(name):
        return Path(found)
    package, instructions = CLIENTS[name]
    return conda_prefix(name, [package], f"{name} ({instructions}), or ") / "bin" / name


def conda_prefix(name: str, packages: list[str], alternative: str = "") -> Path:
    """A folder with these conda-forge packages in it."""
    prefix = CACHE / name
    # Written last, so that an interrupted install or another list of packages starts again.
    stamp = prefix / "installed.txt"
    if stamp.exists() and stamp.read_text().split() == packages:
        return prefix
    installer = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if installer is None:
        raise NoInstaller(
            f"{name} is missing: install {alternative}micromamba ({MICROMAMBA}) to have it fetched"
        )
    say(f"Installing {' '.join(packages)} into {prefix}")
    shutil.rmtree(prefix, ignore_errors=True)
    run(installer, "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", *packages)
    stamp.write_text("\n".join(packages))
    return prefix


def npm_prefix(package: str, version: str) -> Path:
    """A folder with this package in its node_modules."""
    prefix = CACHE / f"{package}-{version}"
    if not (stamp := prefix / "installed.txt").exists():
        if not shutil.which("npm"):
            raise NoInstaller(f"{package} is missing: install Node.js and npm to have it fetched")
        say(f"Installing {package} into {prefix}")
        run("npm", "install", "--ignore-scripts", "--no-audit", "--prefix", prefix, f"{package}@{version}")
        stamp.touch()
    return prefix


def system_packages(packages: dict[str, str]) -> None:
    """Installs, as root, the Debian package of each program that is missing."""
    missing = [package for program, package in packages.items() if not shutil.which(program)]
    if not missing:
        return
    if not shutil.which("apt-get"):
        raise Failure(f"install your system's {', '.join(missing)}, or start Docker so that kind is used")
    say(f"Installing {' '.join(missing)} with apt-get")
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    run("apt-get", "update", env=environment)
    run("apt-get", "install", "-y", "--no-install-recommends", *missing, env=environment)
