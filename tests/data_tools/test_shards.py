import gzip
import hashlib
import io
import json
import shutil
import sys
import tarfile
import zipfile

import pytest

from batchyard.data_tools import inputs
from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.fingerprints import fingerprint
from batchyard.data_tools.readers import archives
from batchyard.hpc_tech.staging.needs import extras_for
from batchyard.launch.remote.inputs import specs_of
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import RunError

from support import corpora
from support.reading import PAIRS, corpus_of, pairs_in, read, table, write

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1\n"


def json_lines(pairs):
    return "".join(json.dumps({"en": en, "hr": hr}) + "\n" for en, hr in pairs)


def side(pairs, index):
    return "".join(pair[index] + "\n" for pair in pairs)


def pack(path, files):
    """Write the files into an archive, or into a folder if the path has no suffix."""
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    if not path.suffix:
        for name, content in files.items():
            write(path / name, content)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name, content in files.items():
                (info := tarfile.TarInfo(f"./{name}")).size = len(content)
                archive.addfile(info, io.BytesIO(content))
        write(path, {".gz": gzip.compress, ".zst": zstd.compress}.get(path.suffix, bytes)(packed.getvalue()))
    return str(path)


LAYOUTS = {
    "one file": {"corpus/a.tsv": table(PAIRS), "README.md": "About", "__MACOSX/corpus/._a.tsv": b"\0", ".DS_Store": b"\0"},
    "shards": {"part-2.jsonl": json_lines(PAIRS[:1]), "part-3.jsonl": "", "part-10.jsonl.gz": gzip.compress(json_lines(PAIRS[1:]).encode())},
    "own headers": {"0.tsv": "", "1.tsv": table(PAIRS[:2]), "2.tsv": table([pair[::-1] for pair in PAIRS[2:]], ("hr", "en"))},
    "splits": {"test/0.tsv": table([("a", "b")]), "train/0.tsv": table(PAIRS)},
    "OPUS": {"News.en-hr.en": side(PAIRS, 0), "News.en-hr.hr": side(PAIRS, 1), "News.en-hr.xml": "<a/>", "LICENSE": ""},
}  # fmt: skip


@pytest.mark.parametrize("name", ["a", "a.zip", "a.tar", "a.tar.gz", "a.tar.zst"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_and_every_archive_give_the_same_pairs(tmp_path, name, layout):
    assert read(path=pack(tmp_path / name, LAYOUTS[layout])) == PAIRS


def test_zstd_is_read_through_all_its_frames(tmp_path):
    content = zstd.compress(json_lines(PAIRS[:2]).encode()) + zstd.compress(json_lines(PAIRS[2:]).encode())
    assert read(path=write(tmp_path / "a.jsonl.zst", content)) == PAIRS


@pytest.mark.parametrize("name", ["a", "a.zip", "a.tar.gz"])
def test_a_glob_or_a_name_picks_among_the_files(tmp_path, name):
    files = {
        f"x/{n}.{kind}": side(PAIRS[2 * n :][:2], index) for n in (0, 1) for index, kind in enumerate(("src", "trg"))
    }
    path = pack(tmp_path / name, files | {"x/all.tsv": table(PAIRS)})
    assert read(path=f"{path}/x/all.tsv") == read(path=f"{path}/**/*.tsv") == PAIRS
    assert read(source=f"{path}/x/*.src", target=f"{path}/x/*.trg") == PAIRS
    with pytest.raises(RunError, match=r"several kinds: x/0.src, x/0.trg, x/all.tsv\. Name those to read"):
        read(path=path)
    with pytest.raises(RunError, match=r"2 source files .* and 1 target files"):
        read(source=f"{path}/x/*.src", target=f"{path}/x/1.trg")


def test_each_purpose_reads_its_split_and_what_is_not_read_is_named(tmp_path):
    files = {"train.tsv": table(PAIRS[:2]), "dev.tsv": table(PAIRS[2:3]), "test.tsv": table(PAIRS[3:]), "README": "a"}
    corpus = corpus_of(path=(path := pack(tmp_path / "a", files)), validation=path)
    assert [(example[:2], example.held_out) for example in corpus] == list(
        zip(PAIRS, [False, False, True], strict=False)
    )
    assert "are not of the split train are not read: dev.tsv, test.tsv" in "".join(corpus.warnings)
    assert "are not read: README" in "".join(corpus.warnings)
    assert pairs_in(Corpus(DataSpec(path=path), "", False)) == read(path=path, split="test") == PAIRS[3:]
    assert read(path=f"{path}/*", exclude=path) == [PAIRS[2], *PAIRS[:2]]


def test_the_best_pairs_are_those_of_all_shards(tmp_path):
    files = {f"{n}.txt": corpora.macocu(PAIRS[2 * n :][:2], [("0.5", "0.5"), ("0.9", "0.9")]) for n in (0, 1)}
    assert read(path=pack(tmp_path / "a", files), top=3) == [PAIRS[0], PAIRS[1], PAIRS[3]]


def test_a_compressed_tar_is_not_unpacked_again_for_each_shard(tmp_path, monkeypatch):
    opened, cursor = [], archives._Cursor
    monkeypatch.setattr(archives, "_Cursor", lambda *given: opened.append(given) or cursor(*given))
    path = pack(tmp_path / "a.tar.gz", {f"{n}.tsv": table([(f"a{n}", "b")]) for n in range(40)})
    assert len(read(path=path, task="translation")) == 40
    assert len(opened) < 10


def cut(name, size):
    return lambda folder: write(folder / name, (folder / pack(folder / name, LAYOUTS["shards"])).read_bytes()[:size])


REFUSED = {
    "is damaged or cut short": cut("a.zip", -30),
    "a.tar.gz is damaged": cut("a.tar.gz", -4),
    "a.tar.zst is damaged": cut("a.tar.zst", -4),
    "the archive's end is missing": cut("a.tar", 1024),
    "a.zst is damaged": lambda folder: write(folder / "a.zst", zstd.compress(b"a")[:4] + b"garbled" * 9),
    "1.jsonl, line 2, is not valid JSON": lambda folder: pack(folder / "a.zip", {"0.jsonl": json_lines(PAIRS), "1.jsonl": "{}\n{a"}),
    "a.parquet is a Git LFS pointer": lambda folder: pack(folder / "a", {"a.parquet": LFS_POINTER}),
    "a.txt is a Git LFS pointer": lambda folder: write(folder / "a.txt", LFS_POINTER),
    "Save the sheet as CSV": lambda folder: pack(folder / "a.zip", {"[Content_Types].xml": ""}),
    "b.zip is an archive": lambda folder: pack(folder / "a.tar", {"b.zip": b"PK\x03\x04"}),
    "holds no data files": lambda folder: pack(folder / "a", {"README.md": "a"}),
    "no files named for the split train": lambda folder: pack(folder / "a", {"0.tsv": table(PAIRS), "test.tsv": table(PAIRS)}),
    "which has another number": lambda folder: pack(folder / "a", dict.fromkeys(("0.en", "1.en", "0.hr", "2.hr"), "a")),
}  # fmt: skip


@pytest.mark.parametrize("message", REFUSED)
def test_refused(tmp_path, message):
    with pytest.raises(RunError, match=message):
        read(path=REFUSED[message](tmp_path))


def test_the_fingerprint_follows_the_shards_content(tmp_path):
    def of(path):
        return fingerprint(DataSpec(path=str(path)), "")

    first = of(pack(tmp_path / "a", LAYOUTS["shards"]))
    write(shutil.copytree(tmp_path / "a", tmp_path / "b") / "README.md", "About")
    assert first == of(tmp_path / "b") == of(tmp_path / "b/part-*")
    write(tmp_path / "a/part-3.jsonl", json_lines(PAIRS))
    (tmp_path / "b/part-2.jsonl").unlink()
    archive = pack(tmp_path / "a.zip", LAYOUTS["shards"])
    assert len({first, of(tmp_path / "a"), of(tmp_path / "b"), of(archive), of(f"{archive}/part-2.jsonl")}) == 5
    # That of a plain file is part of stored runs.
    assert (
        of(write(tmp_path / "a.tsv", "a"))
        == hashlib.sha256(f"{hashlib.sha256(b'a').hexdigest()}.tsv".encode()).hexdigest()[:16]
    )


def test_a_glob_is_named_by_what_it_spells_out():
    data = DataSpec(sources=[{"path": path} for path in ("web/*.jsonl", "web/news-*.jsonl", "books/**/*")])
    assert inputs.source_names(data) == ["web", "news", "books"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.path=a/*.csv", "matches no file"),
        ("data.path=a data.validation=a.zip/part-2.json", "no such file in a.zip. Did you mean part-2.jsonl?"),
        ("data.path=a/* data.split=train", "is a glob, so all of it would be read"),
        ("data.path=a.zip data.split=train", "has no files named for the split train"),
    ],
)
def test_mistakes_are_refused_before_the_queue(cli, user, words, message):
    for name in ("a", "a.zip"):
        pack(user.cwd / name, LAYOUTS["shards"])
    assert message in cli("experiment=mt-train", "dry_run=true", *words.split(), status=2).stderr


def test_only_what_may_hold_arrow_needs_the_data_extra(cli, user):
    pack(user.cwd / "a", LAYOUTS["shards"])
    write(user.cwd / "b/0.parquet", "")
    specs = specs_of(["experiment=mt-train", "data.path=a,a/*.jsonl,c.sdlxliff,c.tsv.zst,b,b/*.parquet,c.tar.gz,o/n"])
    assert ["data" in extras_for(spec) for spec in specs] == [False] * 4 + [True] * 4
