from batchyard.launch.control.headlines import result_line, result_rows


def test_only_the_headlines_of_training_and_scoring_are_shown():
    trained = {
        "loss": 3.0,
        "eval_loss": 2.0,
        "eval_loss_before": 4.0,
        "tokens_per_second": 1234.5,
        "mfu": 0.25,
        "tflop": 9.0,
    }
    assert dict(result_rows(trained)) == {
        "Validation loss": "4.0000 before, 2.0000 after",
        "Last step's loss": "3",
        "Speed": "1,234 tokens/s, 25.0% MFU",
    }
    assert result_line(trained) == "eval_loss=2 loss=3 tokens_per_second=1234"
    assert result_rows({"chrf": 12.3, "chrf_low": 11.5, "chrf_high": 13.1}) == [("chrF", "12.3 (11.5 to 13.1)")]
    gain = {"chrf": 12.3, "chrf_difference": 8.981, "chrf_p": 0.001}
    assert result_rows(gain) == [("chrF", "12.3, +8.98 on the baseline (p = 0.001)")]
    assert result_rows({"own": 0.5, "text": "x"}) == [("own", "0.5")]
