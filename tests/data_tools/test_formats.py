import pytest

from batchyard.spec.errors import RunError

from support.reading import corpus_of, pairs_in, read, write

TWO = [("Salt & pepper", "Sol i papar"), ("Six bees", "Šest pčela")]
WMT = """<?xml version="1.0"?>
<dataset id="t"><collection id="general">
<doc id="a" origlang="en">
  <src lang="en"><p><seg id="1">Salt &amp; pepper</seg></p><p><seg id="2">Six bees</seg></p></src>
  <ref lang="hr" translator="A"><p><seg id="2">Šest pčela</seg></p></ref>
  <ref lang="hr" translator="B"><p><seg id="1">Sol i papar</seg><seg id="2">Pčele</seg></p></ref>
  <hyp lang="hr" system="X"><p><seg id="1">Sol</seg></p></hyp>
</doc>
<doc id="b" origlang="hr"><src lang="hr"><seg id="1">Da</seg></src><ref lang="en"><seg id="1">Yes</seg></ref></doc>
<doc id="c" testsuite="s"><src lang="en"><seg id="1">Alone</seg></src></doc>
</collection></dataset>"""
XLIFF_1 = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en-US" target-language="hr-HR"><body>
  <trans-unit id="1"><source>Salt &amp; <g id="1">pepper</g><x id="2"/></source>
    <target>Sol i <bpt id="1">&lt;b></bpt>papar<ept id="1">&lt;/b></ept></target><note>n</note></trans-unit>
  <trans-unit id="2"><source>a</source><alt-trans><source>a</source><target>b</target></alt-trans></trans-unit>
  <group translate="no"><trans-unit id="3"><source>c</source><target>c</target></trans-unit></group>
  <trans-unit id="4"><source>d</source><target state="needs-translation">d</target></trans-unit>
  <trans-unit id="5"><source>Six bees e</source>
    <seg-source><mrk mtype="seg" mid="1">Six bees</mrk> <mrk mtype="seg" mid="2">e</mrk></seg-source>
    <target><mrk mtype="seg" mid="1">Šest pčela</mrk> <mrk mtype="seg" mid="2"/></target></trans-unit>
</body></file>
<file source-language="en" target-language="de"><trans-unit id="1"><source>f</source><target>g</target></trans-unit></file>
</xliff>"""
XLIFF_2 = """<!-- Exported --><xliff version="2.0" xmlns:mtc="urn:m" srcLang="hr" trgLang="en"><file id="f"><unit id="1">
  <mtc:matches><mtc:match><source>a</source><target>b</target></mtc:match></mtc:matches>
  <segment state="final"><source>Sol i <pc id="1">papar</pc></source><target>Salt &amp; pepper<ph id="2"/></target></segment>
  <ignorable><source> </source></ignorable>
  <segment><source>Šest pčela</source><target>Six bees</target></segment>
  <segment state="initial"><source>c</source><target>c</target></segment>
</unit></file></xliff>"""
PO = """# A title
msgid ""
msgstr ""
"Language: hr_HR\\n"
"Content-Type: text/plain; charset=UTF-8\\n"
"Plural-Forms: nplurals=3; plural=(n%10==1 && n%100!=11 ? 0 : n%10>=2 && n%10<=4 ? 1 : 2);\\n"

msgctxt "menu"
msgid ""
"Say\u2028"
"\\"yes\\""
msgstr "Reci \\"da\\""

msgid "%d bee"
msgid_plural "%d bees"
msgstr[0] "%d pčela"
msgstr[1] "%d pčele"
msgstr[2] "%d pčela"

#, fuzzy, c-format
msgid "a"
msgstr "b"

msgid "c"
msgstr ""

#~ msgid "d"
#~ msgstr "e"
"""
TATOEBA = "eng\tsrp_Cyrl\ta\tb\neng\thrv\tSalt & pepper\tSol i papar\nhrv\teng\tŠest pčela\tSix bees\n"
EMPTY, OTHER = "with an empty side", "in other languages"
FORMATS = {
    "wmt.xml": (WMT, TWO, {"further references of a sentence": 1, "in another direction": 1, "without a reference": 1}),
    "one.sdlxliff": (XLIFF_1, TWO, {EMPTY: 2, OTHER: 1, "marked as not to be translated": 1, "marked as unfinished": 1}),
    "two.xml": (XLIFF_2, TWO, {"marked as unfinished": 1}),
    "hr.po": (
        PO,
        [('Say\u2028"yes"', 'Reci "da"'), ("%d bee", "%d pčela"), ("%d bees", "%d pčele")],
        {EMPTY: 1, "marked as fuzzy": 1, "marked as obsolete": 1, "further plural forms": 1},
    ),
    "bare.po": ('msgid "a"\nmsgstr "š"\n', [("a", "š")], {}),
    "test.txt": (TATOEBA, TWO, {OTHER: 1}),
    "saved.csv": (TATOEBA.replace("\t", ";"), TWO, {OTHER: 1}),
    "titled.tsv": ('Test set\n"eng"\t"hrv"\t"Yes."\t"Da."\n', [("Yes.", "Da.")], {"above the header": 1}),
    "header.tsv": ("eng\thrv\tdeu\tfra\nno\tne\tnein\tnon\n", [("no", "ne")], {}),
    "memory.xml": ('<tmx><tu><tuv lang="en"><seg>a</seg></tuv><tuv lang="hr"><seg>š</seg></tuv></tu></tmx>', [("a", "š")], {}),
    "part-00000": ('{"en": "a", "hr": "š"}\n', [("a", "š")], {}),
}  # fmt: skip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_its_pairs_and_counts_the_rest(tmp_path, name, encoding):
    content, pairs, dropped = FORMATS[name]
    corpus = corpus_of(path=write(tmp_path / name, content.replace("\n", "\r\n").encode(encoding)))
    assert (pairs_in(corpus), corpus.dropped) == (pairs, dropped)


@pytest.mark.parametrize("name", ["wmt.xml", "one.sdlxliff", "two.xml", "hr.po", "test.txt"])
def test_a_file_in_other_languages_is_refused(tmp_path, name):
    with pytest.raises(RunError, match="it needs text under en and fr"):
        read(path=write(tmp_path / name, FORMATS[name][0]), target_lang="fr")


@pytest.mark.parametrize(("one", "other"), [("sr-Cyrl", "sr-Latn"), ("pt-PT", "pt-BR"), ("zh_TW", "zh_CN")])
def test_a_script_or_a_region_tells_the_direction(tmp_path, one, other):
    def wmt(*directions):
        side = '<{0} lang="{1}"><seg id="1">{0} {1}</seg></{0}>'.format
        documents = "".join(f"<doc>{side('src', source)}{side('ref', target)}</doc>" for source, target in directions)
        return write(tmp_path / "wmt.xml", f"<dataset>{documents}</dataset>")

    corpus = corpus_of(path=wmt((other, one), (one, other)), source_lang=one, target_lang=other)
    assert (pairs_in(corpus), corpus.dropped) == ([(f"src {one}", f"ref {other}")], {"in another direction": 1})
    assert read(path=wmt(("en", one), (other, "en")), target_lang=other) == [("ref en", f"src {other}")]
    unit = "<trans-unit><source>a</source><target>b</target></trans-unit>"
    xliff = write(tmp_path / "a.xlf", f'<xliff><file source-language="{one}">{unit}</file></xliff>')
    assert read(path=xliff, source_lang=one, target_lang=other) == [("a", "b")]
    assert read(path=xliff, source_lang=other, target_lang=one) == [("b", "a")]


def sgm(*documents):
    written = (
        f'<DOC sysid={by} docid="{name}">\n<p>\n<seg id="1"> {text} </seg>\n</p>\n</DOC>\n'
        for by, name, text in documents
    )
    return f'<refset setid="t">\n{"".join(written)}</refset>\n'


def test_sgm_is_matched_by_its_ids(tmp_path):
    source = write(tmp_path / "en.sgm", sgm(("x", "a", "Salt &amp; pepper"), ("x", "b", "1 < 2 & <3>")))
    target = write(tmp_path / "hr.sgm", sgm(("A", "b", "Manje"), ("A", "a", "Sol i papar"), ("B", "a", "Sol")))
    pairs, corpus = [TWO[0], ("1 < 2 & <3>", "Manje")], corpus_of(source=source, target=target)
    assert (pairs_in(corpus), corpus.dropped) == (pairs, {"further references of a sentence": 1})
    assert read(source=source, target=write(tmp_path / "a.hr", "Sol i papar\nManje\n")) == pairs
    assert read(path=source) == [("", text) for text, _ in pairs]
    with pytest.raises(RunError, match="has segment 1 of the document b"):
        read(source=source, target=write(tmp_path / "other.sgm", sgm(("A", "a", "x"), ("A", "c", "y"))))


REFUSED = {
    "page.txt": ("<!DOCTYPE html>\n<title>Sign in</title>", "is markup.*HTML"),
    "page.tsv": ("<html><body>Not found</body></html>", "is markup.*HTML"),
    "declared.xml": ('<?xml version="1.0"?><a>b</a>', "is markup.*XML"),
    "wiki_00": ('<doc id="1" title="A">\nText.\n</doc>\n', "is markup.*XML"),
    "paragraphs.txt": ("<p>One.</p>\n<p>Two.</p>\n", "is markup.*XML"),
    "film.srt": ("1\n00:00:01,000 --> 00:00:02,000\nHello.\n", "is markup.*subtitles"),
    "cut.xlf": (XLIFF_2[:-20], "line 7, is not valid XML"),
    "cut.sgm": ('<srcset>\n<doc>\n<seg id="1">a', "line 3, has a <seg> that is never closed"),
    "broken.po": ('msgid "a"\nmsgstr "b"\nc\n', "line 3, is not valid PO"),
    "joined.po": (PO + "\n" + PO.replace("hr_HR", "de"), "has two headers"),
    "ragged.txt": (TATOEBA + "eng\thrv\ta\n", "line 4, has 3 columns"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(RunError, match=f"{name}.*{message}"):
        read(path=write(tmp_path / name, content))


@pytest.mark.parametrize(("content", "message"), [(XLIFF_2, "Give it as data.path"), ("<a1>\n</a1>\n", "is markup")])
def test_markup_is_no_side_of_aligned_files(tmp_path, content, message):
    with pytest.raises(RunError, match=message):
        read(source=write(tmp_path / "a.en", content), target=write(tmp_path / "a.hr", content))


@pytest.mark.parametrize(
    "line", ["<s> One </s>", "<b><i>One</i></b>", "<2hr> One", "<|endoftext|>", "# One", "{one}", "msgid is a word"]
)
def test_a_sentence_may_begin_like_markup(tmp_path, line):
    assert read(path=write(tmp_path / "a.txt", f"{line}\n{line}\n")) == [("", line)] * 2
