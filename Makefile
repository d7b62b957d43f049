PYTHON ?= python3
# The arguments of `python -m benchmarks`, for `bench`.
BENCH ?= minilm-8 minilm-1
# The arguments of `opinfo`, such as --all, --restart, --engine triton or the names of operators.
OPINFO ?=
# The arguments of `onnx-tests`: --engine triton, or parts of the tests' names.
ONNX ?=
# The arguments of `fuzz`, such as the kinds of check and --count.
FUZZ ?=
# The arguments of `corpus`: the folder to write, and --graphs to reuse those of an earlier one.
CORPUS ?= build/corpus
# The arguments of `gpu-test`, `gpu-sanitize`, `gpu-bench` and `gpu-check`: --seconds and --out.
GPU ?=
# With DRY_RUN=1 those four need no GPU, and run a tiny sample on the simulated device.
DRY_RUN ?=

BIN := .venv/bin
INSTALLED := .venv/installed.stamp
SUBPACKAGES := support dialects transforms codegen runtime engine frontends tools

.PHONY: demo test test-slow lint fuzz corpus opinfo onnx-tests operators-page reference-page bench
.PHONY: neon-check compiled-check wheels gpu-env gpu-test gpu-sanitize gpu-bench gpu-check

demo: $(INSTALLED)
	$(BIN)/python -m examples.demo

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# mypy does not follow pyproject.toml's mapping of folders to packages, so it reads a tree of links.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/mypy && mkdir -p build/mypy/transroad
	ln -s $(addprefix ../../../,$(wildcard api/*) $(SUBPACKAGES)) build/mypy/transroad
	MYPYPATH=build/mypy $(BIN)/mypy --strict -p transroad

fuzz: $(INSTALLED)
	PYTHONPATH=test $(BIN)/python -m fuzzing $(FUZZ)

corpus: $(INSTALLED)
	PYTHONPATH=test $(BIN)/python -m helpers.corpus $(CORPUS)

# It needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
neon-check: $(INSTALLED)
	@command -v qemu-aarch64 > /dev/null && command -v aarch64-linux-gnu-gcc > /dev/null || \
		{ echo "apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross" >&2; exit 1; }
	$(BIN)/python -m pytest -n 2 --dist worksteal --neon -k neon test/codegen/native

opinfo: $(INSTALLED)
	PYTHONPATH=test $(BIN)/python -m helpers.opinfo_run $(OPINFO)

onnx-tests: $(INSTALLED)
	PYTHONPATH=test $(BIN)/python -m helpers.onnx_cases $(ONNX)

operators-page: $(INSTALLED)
	PYTHONPATH=test $(BIN)/python -m helpers.operators_page

reference-page: $(INSTALLED)
	PYTHONPATH=test $(BIN)/python -m helpers.reference_page
	PYTHONPATH=test $(BIN)/python -m helpers.api_page

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(BENCH)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

COMPILED_ENV := build/compiled-env
COMPILED_PYTHON := $(COMPILED_ENV)/bin/python

compiled-check: $(COMPILED_ENV)/installed.stamp
	$(COMPILED_PYTHON) -m pytest -n 2 --dist worksteal --show-capture=no test/compiled

# A layer over .venv. ttsem asks for Python 3.12, but runs on 3.11.
$(COMPILED_ENV)/installed.stamp: | $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(COMPILED_ENV)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(COMPILED_PYTHON) -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	$(COMPILED_PYTHON) -m pip install --quiet --no-deps --ignore-requires-python ttsem==0.1.0
	touch $@

# For a GPU machine with no network: run `make wheels` elsewhere, copy wheels/ along with the
# sources, and run `make gpu-check` there. Its $(PYTHON) must have pip, torch, triton, numpy, onnx,
# llvmlite, transformers, pytest, pytest-xdist and hypothesis. The wheels hold the rest.
GPU_ENV := build/gpu-env
GPU_PYTHON := $(GPU_ENV)/bin/python
GPU_PIP := $(GPU_PYTHON) -m pip install --quiet --no-index --find-links wheels
GPU_PACKAGES := '$(shell grep -o 'xdsl==[^"]*' pyproject.toml)' filecheck lit
GPU_READY := $(if $(DRY_RUN),$(INSTALLED),gpu-env)
GPU_CHECK := PYTHONPATH=test $(if $(DRY_RUN),$(BIN)/python,$(GPU_PYTHON)) -m helpers.gpu_check \
	$(if $(DRY_RUN),--dry-run) $(GPU)

wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --only-binary :all: --platform any --dest wheels \
		$(GPU_PACKAGES) setuptools

gpu-test gpu-sanitize gpu-bench: gpu-%: $(GPU_READY)
	$(GPU_CHECK) $*

gpu-check: $(GPU_READY)
	$(GPU_CHECK) test sanitize bench

# A layer over the machine's own packages, which stay untouched. --system-site-packages would
# miss them when $(PYTHON) is itself in a virtual environment.
gpu-env:
	@test -d wheels || { echo "wheels/ is missing: run 'make wheels' with a network" >&2; exit 1; }
	$(PYTHON) -m venv --clear --without-pip $(GPU_ENV)
	$(PYTHON) -c 'import site, sys; [print(f"import site; site.addsitedir({p!r})") for p in sys.path if p.endswith("-packages")]' \
		> "$$($(GPU_PYTHON) -c 'import site; print(site.getsitepackages()[0])')/machine.pth"
	$(GPU_PIP) $(GPU_PACKAGES)
	$(GPU_PIP) --no-deps -e .
