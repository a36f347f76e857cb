"""A site and a laptop, made of this machine's parts: a real sshd on loopback, Pythons, packages and an image."""

import contextlib
import getpass
import importlib.metadata
import io
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .user import User, wait_until

PACKAGES = Path(sysconfig.get_path("purelib"))
BASE_PYTHON = Path(sys._base_executable).resolve()
USER = getpass.getuser()
COMMIT = "c0ffee" + "0" * 34
# The site's module has torch and the rest of the tests' packages, but for these, which must come from the laptop.
NOT_ON_SITE = ("hydra-core", "omegaconf", "submitit", "peft")
HEAVY = "torch|functorch|transformers|accelerate|peft|deepspeed"
LMOD = Path("/usr/share/lmod/lmod/init/bash")


def require(program, more_path="/usr/sbin"):
    """`make test` installs it, so under CI a test fails without it."""
    if not (found := shutil.which(program, path=f"{os.environ['PATH']}:{more_path}")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed: see `make test-tools`")
    return found


def require_lmod():
    require("lmod", LMOD.parents[1] / "libexec")


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def link_packages(folder, without):
    """The tests' own packages, less those whose names match."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in PACKAGES.iterdir():
        if not re.match(without, path.name, re.I):
            (folder / path.name).symlink_to(path)


def make_venv(folder, without):
    subprocess.run([BASE_PYTHON, "-m", "venv", "--without-pip", folder], check=True)
    link_packages(folder / PACKAGES.relative_to(sys.prefix), without)
    (folder / "bin/uv").symlink_to(Path(sys.prefix, "bin/uv"))
    return folder / "bin/python"


def repack(name, index):
    """An installed package as a wheel again, for an index that needs no network."""
    package = importlib.metadata.distribution(name)
    files = [file for file in package.files if file.suffix != ".pyc" and file.parts[0] != ".."]
    stem = next(file.parts[0] for file in files if file.name == "METADATA").removesuffix(".dist-info")
    with zipfile.ZipFile(index / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file in files:
            wheel.write(file.locate(), str(file))


def repack_with_needs(lines, index):
    """Repack what these requirements name, and all that those need."""
    wanted, done = [(Requirement(line), "") for line in lines], set()
    for needed, extra in wanted:
        key = (canonicalize_name(needed.name), *sorted(needed.extras))
        if key not in done and (not needed.marker or needed.marker.evaluate({"extra": extra})):
            done.add(key)
            repack(needed.name, index)
            own = importlib.metadata.requires(needed.name) or ()
            wanted += [(Requirement(line), extra) for line in own for extra in ("", *needed.extras)]


def install_torch(folder, version, cuda=None, hip=None):
    """A stand-in with the files that tell a torch's version and build."""
    (folder / "torch").mkdir(parents=True)
    (folder / "torch/__init__.py").write_text("from torch.version import __version__")
    lines = [f"__version__ = {version!r}", f"cuda: 'str | None' = {cuda!r}", f"hip = {hip!r}"]
    (folder / "torch/version.py").write_text("\n".join(lines))
    (folder / "torch.egg-info").mkdir()
    (folder / "torch.egg-info/PKG-INFO").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")


def publish(index, name, version, requires=()):
    """Add a stand-in that knows its version to an index on disk."""
    (folder := index / name).mkdir(parents=True, exist_ok=True)
    write_wheel(folder, name.replace("-", "_"), f"__version__ = {version!r}", version, requires)
    (folder / "index.html").write_text("".join(f'<a href="{w.name}">{w.name}</a>' for w in folder.glob("*.whl")))


def write_wheel(folder, name, source, version="1", requires=()):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{info}/METADATA", "\n".join(lines))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def write_source_archive(folder, name, source, before_setup=""):
    files = {
        f"{name}.py": source,
        "setup.py": f"{before_setup}\nimport setuptools; setuptools.setup(name={name!r}, version='1', py_modules=[{name!r}])",
        "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: 1\n",
    }
    with tarfile.open(folder / f"{name}-1.tar.gz", "w:gz") as archive:
        for file, text in files.items():
            entry = tarfile.TarInfo(f"{name}-1/{file}")
            entry.size, entry.mtime = len(text), 1_700_000_000
            archive.addfile(entry, io.BytesIO(text.encode()))


def write_python_module(folder, packages):
    """Like MareNostrum's, it sets PYTHONHOME and PYTHONPATH."""
    folder.mkdir(parents=True)
    (folder / "pytorch.lua").write_text(
        f'prepend_path("PATH", "{BASE_PYTHON.parent}")\nsetenv("PYTHONHOME", "{sys.base_prefix}")\n'
        f'prepend_path("PYTHONPATH", "{packages}")\nsetenv("FROM_MODULE", "yes")\n'
    )


def make_software(folder, site_modules=()):
    """`cluster.software` for a site with a module that has the tests' torch. The laptop's index gets what that lacks."""
    require_lmod()
    link_packages(folder / "packages", r"hydra|omegaconf|submitit|peft|__editable__|batchyard")
    write_python_module(folder / "modules", folder / "packages")
    for name in site_modules:
        (path := folder / f"modules/{name}.lua").parent.mkdir(exist_ok=True)
        path.touch()
    for name in NOT_ON_SITE:
        repack(name, folder / "index")
    return {"module_paths": [f"{folder}/modules"], "modules": ["pytorch"], "torch_builds": ["*"]}


def make_home(folder):
    """On the site, where a login shell talks."""
    (home := folder / "site").mkdir()
    for name in (".bash_profile", ".bash_logout"):
        (home / name).write_text("printf 'Message of the day'")
    (home / ".bashrc").write_text('python() { echo "not the staged one"; }')
    return home


def offline_environment(cluster):
    """A site's names do not resolve, and its pip is given no index."""
    names = ("SLURM_CONF", "RES_OPTIONS", "GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
    return {name: cluster.env[name] for name in names}


class Laptop(User):
    python = sys.executable

    def start(self, *words, **options):
        return super().start(*words, launcher=[self.python], **options)

    def install(self, wheel, *, without_torch):
        """From here on, its commands are the `batchyard` of a venv that has nothing of the checkout."""
        venv = self.cwd.with_name("venv")
        self.python = make_venv(venv, "__editable__|batchyard|hydra_plugins" + f"|{HEAVY}" * without_torch)
        options = ["--quiet", "--offline", "--no-cache", "--no-config", "--no-deps", f"--python={self.python}"]
        subprocess.run([venv / "bin/uv", "pip", "install", *options, wheel], check=True)
        self.main = venv / "bin/batchyard"

    def put_in_hub_cache(self, name, files):
        repository = self.cwd / ".cache/huggingface/hub" / name
        (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
        (repository / "blobs").mkdir()
        for file, content in files.items():
            (blob := repository / "blobs" / file.replace("/", "-")).write_bytes(content)
            (link := snapshot / file).parent.mkdir(exist_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
        self.write(repository / "refs/main", COMMIT)


def make_laptop(folder, env):
    """Its working folder is its home, and its pip has only the folder `index`."""
    (home := folder / "laptop").mkdir()
    (index := folder / "index").mkdir()
    kept = {name: value for name, value in env.items() if not name.startswith(("PIP_", "UV_", "HF_", "XDG_"))}
    pip = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    # To pip, 0 means that a source archive is looked at without fetching its build tools.
    pip |= {"PIP_NO_BUILD_ISOLATION": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    return Laptop(home, kept | pip | {"HOME": str(home), "HF_HUB_OFFLINE": "1"})


def build_image(apptainer, folder):
    """Its own Python, bash and libraries. The Python looks for packages in /packages. It sets some variables."""
    tree, stdlib = folder / "tree", Path(sysconfig.get_path("stdlib"))
    unneeded = ("site-packages", "test", "idlelib", "config-*", "ensurepip", "tkinter", "lib2to3", "*.opt-?.pyc")
    shutil.copytree(stdlib, tree / "usr/local/lib" / stdlib.name, ignore=shutil.ignore_patterns(*unneeded))
    programs = {"usr/local/bin/python3": BASE_PYTHON} | {
        f"bin/{name}": shutil.which(name) for name in ("sh", "bash", "rm")
    }
    needs = subprocess.run(
        ["ldd", *programs.values(), *stdlib.glob("lib-dynload/*.so")], capture_output=True, text=True
    )
    libraries = {*re.findall(r"(/\S+) \(0x", needs.stdout), *map(str, Path("/lib").glob("*-linux-gnu/libgcc_s.so.1"))}
    libraries |= {
        str(path)
        for name in ("rt.so.1", "pthread.so.0", "dl.so.2")
        for path in Path("/lib").glob(f"*-linux-gnu/lib{name}")
    }
    for inside, source in (programs | {library[1:]: library for library in libraries}).items():
        (tree / inside).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tree / inside)
    for name in ("site-packages", "dist-packages"):
        (tree / "usr/local/lib" / stdlib.name / name).mkdir()
        (tree / "usr/local/lib" / stdlib.name / name / "mounted.pth").write_text("/packages\n")
    for name in ("etc", "tmp", "var/tmp", "proc", "sys", "dev", "packages"):
        (tree / name).mkdir(parents=True)
    for name in ("etc/passwd", "etc/group", "only-in-the-image"):
        (tree / name).touch()
    (tree / ".singularity.d/env").mkdir(parents=True)
    (tree / ".singularity.d/env/80-own.sh").write_text(
        "export SITES=image HF_TOKEN= FROM_IMAGE=yes HUGGINGFACE_HUB_CACHE=/data\n"
    )
    command = [apptainer, "build", "--mksquashfs-args=-noI -noD -noF -noX", folder / "python.sif", tree]
    subprocess.run(
        command, env=os.environ | {"PATH": str(Path(apptainer).parent) + ":" + os.environ["PATH"]}, check=True
    )
    shutil.rmtree(tree)
    return folder / "python.sif"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Sshd:
    """Three hosts: `login`; `mover`, which runs only rsync; and `stale`, for which the user's certificate has expired.

    A file `cut` in its folder breaks the next transfer after a megabyte.
    """

    def __init__(self, home, env):
        self._env = {"HOME": home} | env

    def __enter__(self):
        sshd, ssh, _ = (require(name) for name in ("sshd", "ssh", "rsync"))
        # Short, for the sockets in it.
        self.dir = folder = Path(tempfile.mkdtemp(prefix="ssh-", dir="/tmp"))
        for key in ("host", "user", "authority", "old"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        signing = ["-s", folder / "authority", "-I", "old", "-n", USER, "-V", "20200101:20200102"]
        subprocess.run(["ssh-keygen", "-q", *signing, folder / "old.pub"], check=True)
        ports = {"login": _free_port(), "mover": _free_port(), "stale": _free_port()}
        write_program(
            folder / "only-rsync",
            f'case $SSH_ORIGINAL_COMMAND in "rsync --server "*) ;; *) exit 1 ;; esac\n'
            f'if rm {folder}/cut 2>/dev/null; then stdbuf -o0 head -c 1000000 | sh -c "$SSH_ORIGINAL_COMMAND"\n'
            f'else exec sh -c "$SSH_ORIGINAL_COMMAND"; fi',
        )
        settings = [
            *(f"ListenAddress 127.0.0.1:{port}" for port in ports.values()),
            *(f"HostKey {folder}/host", f"AuthorizedKeysFile {folder}/user.pub", "PidFile none", "StrictModes no"),
            *(f"TrustedUserCAKeys {folder}/authority.pub", "AuthenticationMethods publickey", "PermitUserRC no"),
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in self._env.items()),
            *(f"Match LocalPort {ports['mover']}", f"ForceCommand {folder}/only-rsync"),
        ]
        (folder / "sshd_config").write_text("\n".join(settings) + "\n")
        (folder / "known_hosts").write_text(f"site {(folder / 'host.pub').read_text()}")
        hosts = [
            f"Host {name}\nPort {port}\nIdentityFile {folder}/{'old' if name == 'stale' else 'user'}"
            for name, port in ports.items()
        ]
        rest = f"Host *\nHostName 127.0.0.1\nHostKeyAlias site\nUserKnownHostsFile {folder}/known_hosts\nIdentitiesOnly yes\nBatchMode yes"
        (folder / "config").write_text("\n".join([*hosts, rest]) + "\n")
        # ssh finds its config by the account's home, whatever $HOME says.
        write_program(folder / "bin/ssh", f'exec {ssh} -F {folder}/config "$@"')
        write_program(folder / "bin/rsync", f'exec {shutil.which("rsync")} --bwlimit="${{KB_PER_SECOND:-0}}" "$@"')
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self._process = subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", folder / "log"])
        wait_until(lambda: (folder / "log").exists() and self.log.count("Server listening") == 3, 30, "sshd")
        return self

    @property
    def log(self):
        return (self.dir / "log").read_text()

    def client_env(self, env):
        kept = {name: value for name, value in env.items() if name != "SSH_AUTH_SOCK"}
        return kept | {"PATH": f"{self.dir}/bin:{env['PATH']}", "XDG_RUNTIME_DIR": str(self.dir)}

    def __exit__(self, *error):
        for control in self.dir.glob("batchyard-ssh-*/*"):
            subprocess.run([self.dir / "bin/ssh", "-S", control, "-O", "exit", "login"], capture_output=True)
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self.dir)


def holders_of(text, *folders):
    """The files under these folders that hold the text, and the command lines that do."""
    found = []
    for path in [*(path for folder in folders for path in folder.rglob("*")), *Path("/proc").glob("[0-9]*/cmdline")]:
        with contextlib.suppress(OSError):
            if path.is_file() and not path.is_symlink() and text.encode() in path.read_bytes():
                found.append(path)
    return found
