"""The repository's root, and the text that the reports speak."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SENTENCES_FILE = ROOT / "benchmarks" / "helpers" / "sentences.txt"
