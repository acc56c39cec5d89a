"""The limits of real cards, from NVIDIA's programming guide and data sheets."""

from redline.kernels.cuda.runtime import Card

H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * 1024, has_wgmma=True)
H200 = H100._replace(name="NVIDIA H200")
B200 = Card("NVIDIA B200", (10, 0), 148, 227 * 1024, has_wgmma=False)
RTX_PRO = Card("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 99 * 1024, has_wgmma=False)
SPARK = Card("NVIDIA GB10", (12, 1), 48, 99 * 1024, has_wgmma=False)

ARCHITECTURES = {"sm_90": H100, "sm_100": B200, "sm_120": RTX_PRO, "sm_121": SPARK}
