#!/usr/bin/env bash
# Gathers what gpu.py needs on an offline x86-64 machine that has PyTorch, transformers, pytest, xdist and hypothesis.
# Usage: gather_wheels.sh [FOLDER [PYTHON VERSION]]
set -euo pipefail
folder=${1:-wheels}
mkdir -p "$folder"

python3 -m pip download --quiet --no-deps --only-binary=:all: --dest "$folder" --python-version "${2:-3.12}" \
    --platform=manylinux{2014,_2_17,_2_28,_2_31}_x86_64 \
    'hydra-core>=1.3.2,<1.4' 'omegaconf==2.3.*' msgspec llguidance sentencex==1.0.32 soundfile soxr cffi pycparser
python3 -m pip wheel --quiet --no-deps --wheel-dir "$folder" 'antlr4-python3-runtime==4.9.*' # published as source only
du -sh "$folder"
