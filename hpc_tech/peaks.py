"""Each GPU model's peak dense 16-bit TFLOP/s, from its maker's data sheet, by the name that the driver gives."""

import re

# Custom parts, such as the 64 GB A100 and H100, have no published peak, and so are not here.
_PEAKS = {
    r"A100[- ](SXM4|PCIE)-[48]0GB|A100 80GB PCIe": 312,
    r"H100 80GB HBM3|\bH200$": 989,
    r"MI210": 181,
    r"MI250X$": 191.5,
    r"MI250$": 181,
    r"MI300X|MI325X": 1307,
    r"MI350X": 2300,
    r"MI355X": 2500,
}


def peak_tflops(device_name: str) -> float | None:
    # ROCm calls both parts "MI250X/MI250" on some systems, which does not tell which it is.
    found = {peak for pattern, peak in _PEAKS.items() if re.search(pattern, device_name, re.I)}
    return found.pop() if len(found) == 1 and "/" not in device_name else None
