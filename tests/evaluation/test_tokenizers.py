import pytest
from sacrebleu.metrics import BLEU, TER

from batchyard.evaluation.scores import score

# By the language's tags: a translation, and its reference.
TEXTS = {
    "zh zho_Hans cmn-Hant yue Chinese": ("火车今天晚了十分钟。", "火车今天迟了十分钟。"),
    "ja jpn_Jpan ja-JP": ("電車は今日十分遅れて駅に着きました。", "電車は昨日十分遅れて駅に着きました。"),
    "ko kor_Hang": ("기차가 오늘 십 분 늦게 역에 도착했습니다.", "기차가 어제 십 분 늦게 역에 도착했습니다."),
    "th tha_Thai": ("วันนี้รถไฟมาสายสิบนาที", "วันนี้รถไฟมาช้าสิบนาที"),
    "km khm_Khmr": ("ថ្ងៃនេះរថភ្លើងមកយឺត", "ថ្ងៃនេះរថយន្តមកយឺត"),
    "lo Lao": ("ມື້ນີ້ລົດໄຟມາຊ້າ", "ມື້ນີ້ລົດເມມາຊ້າ"),
    "my bur shn_Mymr": ("ဒီနေ့ရထားနောက်ကျတယ်", "ဒီနေ့ကားနောက်ကျတယ်"),
    "bo dzo_Tibt": ("དེ་རིང་མེ་འཁོར་ཕྱིས་སོང་།", "ཁ་སང་མེ་འཁོར་ཕྱིས་སོང་།"),
}


@pytest.mark.parametrize("tags", TEXTS)
def test_a_language_gets_its_tokenizers_under_any_tag_and_without_one(tags):
    hypothesis, reference = TEXTS[tags]
    # `hr` is a spec's default, also for replies.
    first, *others = (
        score([hypothesis], [[reference]], ["bleu", "ter"], tag, intervals=False) for tag in (*tags.split(), "", "hr")
    )
    assert all(found == first for found in others)
    assert "13a" not in first["bleu_signature"] and first["bleu"] > 50 and 0 < first["ter"] < 30


def test_they_are_sacrebleus_own():
    def scores(hypothesis, reference, tag=""):
        found = score([hypothesis], [[reference]], ["bleu", "ter"], tag, intervals=False)
        return [found["bleu"], found["ter"]]

    def theirs(hypothesis, reference, *metrics):
        return [metric.corpus_score([hypothesis], [[reference]]).score for metric in metrics]

    chinese, thai = TEXTS["zh zho_Hans cmn-Hant yue Chinese"], TEXTS["th tha_Thai"]
    assert scores(*chinese) == theirs(*chinese, BLEU(tokenize="zh"), TER(normalized=True, asian_support=True))
    assert scores(*thai) == theirs(*map(" ".join, thai), BLEU(tokenize="none"), TER())
    quoting = ("She wrote 你好 on a wall, twice.", "She wrote 你好 on the wall, twice.")
    assert scores(*quoting) == scores(*quoting, "zh-Latn") == theirs(*quoting, BLEU(), TER())


@pytest.mark.slow
def test_nltks_metrics_split_words_and_take_gaps_as_bleu_does():
    (hypothesis, reference), metrics = TEXTS["th tha_Thai"], ["gleu", "nist", "ribes"]
    found = score([hypothesis], [[reference]], metrics, intervals=False)
    assert all(found[name] > 0 and "tok:char" in found[f"{name}_signature"] for name in metrics)
    assert score([hypothesis], [[""], [reference]], metrics, intervals=False) == found
