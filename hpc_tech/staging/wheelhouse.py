"""Choose and download the packages that a site's Python lacks, on a machine that may be nothing like it.

uv resolves, since pip would read `sys_platform` and the like for this machine. pip downloads, which uv does not do.
"""

import ast
import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from batchyard.console.messages import counted
from batchyard.hpc_tech.staging.interpreter import Interpreter
from batchyard.spec.errors import Problem, Refused

# The site installs with these, and builds what comes only as source, such as DeepSpeed.
_INSTALLERS = ("pip>=23", "setuptools>=70.1")
# The minor versions of glibc that uv can resolve for.
_GLIBC_TARGETS = (17, 28, *range(31, 41))
_AS_FOR_PIP = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL", "cert": "SSL_CERT_FILE"}
_TORCH_BACKEND = "--torch-backend={build}"
_KEY = "cluster.software.packages"
# How uv and pip report a network failure. pip then adds, misleadingly, that no version was found.
_UNREACHABLE = re.compile(
    r"dns error|error sending request|Failed to establish a new connection|name resolution|Name or service not known"
    r"|Connection refused|timed out|invalid peer certificate|CERTIFICATE_VERIFY_FAILED|ProxyError"
)
_PIN = re.compile(r"^([\w.-]+)==(\S+)", re.M)


@dataclass(frozen=True)
class Wheelhouse:
    """A local folder of package files for one Python on a site."""

    folder: Path
    python: Interpreter
    # One more index, such as that of torch's ROCm builds.
    index: str | None = None

    @property
    def _glibc(self) -> int:
        return int((self.python.glibc or "2.17").split(".")[1])

    def resolve(self, requirements: Sequence[str], own: Sequence[Path], preferred: Mapping[str, str]) -> dict[str, str]:
        """Choose the version of every package but the user's own wheels.

        The site's versions are kept where they fit.
        """
        has = self.python.versions
        # A plain version of torch would come from the usual index. pip must be new enough for the site's Python.
        free = ("pip", *(["torch"] if self.index and "+" not in preferred.get("torch", "") else []))
        kept = {name: version for name, version in preferred.items() if name not in free} | has
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for name in has:
                _write_stand_in(folder, name, has[name], [] if name == "torch" else self.python.requires[name])
            wanted, overrides, pins = (folder / f"{name}.txt" for name in ("wanted", "overrides", "pins"))
            wanted.write_text("\n".join([*_INSTALLERS, *requirements, *(wheel.as_uri() for wheel in own)]))
            # The site's torch is kept whatever others require, since it is built for the site's GPUs and network.
            overrides.write_text(f"torch=={has['torch']}" if "torch" in has else "")
            # uv prefers the versions that it finds in an existing output file.
            pins.write_text("\n".join(f"{name}=={version}" for name, version in kept.items() if _is_valid(version)))
            # uv builds an old source archive to learn its requirements. That takes real packages, not the stand-in
            # wheels.
            (real := folder / "real.txt").write_text("\n".join(f"{n}!={v}" for n, v in has.items() if _is_valid(v)))
            options, env = self._index_settings()
            command = [*self._compile(str(wanted)), *options, "--no-annotate", f"--find-links={folder}"]
            command += [f"--override={overrides}", f"--build-constraints={real}", f"--output-file={pins}"]
            _run(command, env, f"No set of packages fits the site's Python {self.python.version}")
            return _read_pins(pins.read_text(), own)

    def index_of_torch(self, build: str) -> str | None:
        """Return the URL of PyTorch's index for a build, or None if pip is set to use no index. uv knows the URL, and
        pip needs it to download.
        """
        options, env = self._index_settings()
        if "--no-index" in options:
            return None
        with tempfile.TemporaryDirectory() as temporary:
            wanted, pins = Path(temporary, "wanted.txt"), Path(temporary, "pins.txt")
            wanted.write_text("torch")
            command = [*self._compile(str(wanted)), "--no-deps", "--emit-index-annotation", f"--output-file={pins}"]
            _run([*command, _TORCH_BACKEND.format(build=build)], env, f"torch's {build} build was not found")
            return re.findall(r"# from (\S+)", pins.read_text())[0]

    def _compile(self, wanted: str) -> list[str]:
        """Return the start of the uv command that resolves for the site's Python and platform."""
        target = max(minor for minor in _GLIBC_TARGETS if minor <= max(self._glibc, 17))
        command = [sys.executable, "-m", "uv", "pip", "compile", wanted, "--quiet", "--no-config"]
        command += [f"--python={sys.executable}", f"--python-version={self.python.version}"]
        return [*command, f"--python-platform={self.python.machine}-manylinux_2_{target}"]

    def is_on_site(self, name: str, version: str) -> bool:
        has = self.python.versions.get(name, "")
        return _is_valid(has) and Version(has) == Version(version)

    def _index_settings(self) -> tuple[list[str], dict[str, str]]:
        """Translate pip's index settings into options and variables for uv.

        An index's URL may hold a password, so it goes in a variable.
        """
        listed = _run([sys.executable, "-m", "pip", "config", "list"], {}, "pip does not run")
        found = sorted(re.findall(r"^(global|:env:)\.([\w-]+)=(.*)", listed, re.M), reverse=True)
        settings = {name: " ".join(ast.literal_eval(value).split()) for _, name, value in found}
        settings["extra-index-url"] = f"{self.index or ''} {settings.get('extra-index-url', '')}".strip()
        options = [f"--find-links={link}" for link in settings.get("find-links", "").split()]
        options += ["--no-index"] if settings.get("no-index", "0").lower() in ("1", "true", "yes") else []
        env = {variable: settings[name] for name, variable in _AS_FOR_PIP.items() if settings.get(name)}
        # The user's index wins for what it has. Otherwise, as in pip, the best version of all wins.
        return [*options, f"--index-strategy=unsafe-{'first' if self.index else 'best'}-match"], env

    def download(self, pins: Mapping[str, str]) -> list[Path]:
        """Download the packages that are not in the wheelhouse yet, and return the files of all."""
        self.folder.mkdir(parents=True, exist_ok=True)
        # With ==, pip would take 2.0+cpu for 2.0.
        if missing := [f"{name}==={version}" for name, version in pins.items() if not self._file(name, version)]:
            tags = [*(f"manylinux_2_{minor}" for minor in range(self._glibc, 4, -1)), "manylinux2014", "linux"]
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "--python-version", self.python.version]
            command += [f"--platform={tag}_{self.python.machine}" for tag in tags]
            env = {"PIP_EXTRA_INDEX_URL": self._index_settings()[1]["UV_EXTRA_INDEX_URL"]} if self.index else {}
            print(f"Downloading {counted(len(missing), 'package')}", flush=True)
            # A killed pip may leave half a file. Its own cache keeps what it has fetched.
            with tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as temporary:
                _run([*command, "--dest", temporary, *missing], env, "A download failed", shown=sys.stderr.isatty())
                for file in Path(temporary).iterdir():
                    file.replace(self.folder / file.name)
        found = {name: self._file(name, version) for name, version in pins.items()}
        if lost := [name for name, file in found.items() if file is None]:
            raise Refused(Problem(_KEY, None, f"pip gave no wheel or source archive of {', '.join(lost)}"))
        return list(filter(None, found.values()))

    def _file(self, name: str, version: str) -> Path | None:
        for file in sorted(self.folder.iterdir()):
            with contextlib.suppress(ValueError):
                parse = parse_wheel_filename if file.suffix == ".whl" else parse_sdist_filename
                found, its_version = parse(file.name)[:2]
                if found == canonicalize_name(name) and its_version == Version(version):
                    return file
        return None

    def add_own(self, source: str) -> Path:
        """Build a wheel of the user's project, and return its path.

        The path has a hash of its content, since a project's version seldom changes when its code does.
        """
        with tempfile.TemporaryDirectory() as temporary:
            command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", temporary, source]
            _run(command, {}, f"{source} cannot be built")
            (wheel,) = Path(temporary).iterdir()
            with zipfile.ZipFile(wheel) as archive:
                content = sorted((entry.filename, entry.CRC, entry.file_size) for entry in archive.infolist())
            target = self.folder / f"own-{hashlib.sha256(str(content).encode()).hexdigest()[:12]}" / wheel.name
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                Path(shutil.move(wheel, target.with_suffix(".part"))).replace(target)
        return target


def _read_pins(text: str, own: Sequence[Path]) -> dict[str, str]:
    """Read the versions from uv's output.

    Raises `Refused` for a package that is named by URL or folder, since only versions can be downloaded.
    """
    carried = {parse_wheel_filename(wheel.name)[0] for wheel in own}
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    # Without the address, which may hold a password.
    unpinned = [line.partition(" @ ")[0] for line in lines if not _PIN.match(line)]
    if lost := [name for name in unpinned if name not in carried]:
        reason = f"a requirements file or a package asks for these by address or folder: {', '.join(lost)}"
        raise Refused(Problem(_KEY, None, reason, f"Move each to an entry of its own in {_KEY}, without -e."))
    return dict(_PIN.findall(text))


def _is_valid(version: str) -> bool:
    try:
        return bool(Version(version))
    except InvalidVersion:
        return False


def _write_stand_in(folder: Path, name: str, version: str, requires: Sequence[str]) -> None:
    """Write a metadata-only wheel, so that the resolver sees a package that the site has and no index may have."""
    if not _is_valid(version):
        return
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    for line in requires:
        with contextlib.suppress(InvalidRequirement):
            lines.append(f"Requires-Dist: {Requirement(line)}")
    lines += {f"Provides-Extra: {extra}" for extra in re.findall(r'extra == "(.*?)"', "\n".join(lines))}
    stem = f"{name.replace('-', '_')}-{Version(version)}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")


def _run(command: Sequence[str], env: Mapping[str, str], failure: str, *, shown: bool = False) -> str:
    output = sys.stderr if shown else subprocess.PIPE
    done = subprocess.run(
        command, env={**os.environ, **env}, stdout=output, stderr=subprocess.PIPE, text=True, check=False
    )
    if done.returncode:
        if _UNREACHABLE.search(done.stderr):
            failure = "The package index cannot be reached from this machine"
        raise Refused(Problem("", None, f"{failure}:\n{done.stderr.strip()[-1500:]}", f"Check {_KEY} and the network."))
    return done.stdout
