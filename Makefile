# Each target sets up what it needs, inside this folder.
PYTHON ?= python3
BIN := .venv/bin
JAR := bridge/trainbridge/jvm/trainbridge.jar
GRADLE_VERSION := 9.3.1
SCRATCH_REPOSITORY := -Dmaven.repo.local=$(CURDIR)/build/repository
STAGE := publishAllPublicationsToStagingRepository
NUMPY_2 := numpy==2.2.6
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge
CORE_SUITE := -k "not mxnet and not Mxnet" tests/conformance tests/exact tests/core/test_pytorch.py

# Packages are compiled as they are first imported, which spares the many that never are.
INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

ifneq ($(shell command -v gradle),)
GRADLE ?= gradle
else ifneq ($(shell command -v micromamba),)
GRADLE ?= .tools/gradle/bin/gradle
else
GRADLE ?= ./gradlew
endif
HAS_GRADLE := $(filter .tools/%,$(GRADLE))

.PHONY: demo test lint lint-java test-python test-cards test-java test-long test-free-threaded \
	test-oldest test-oldest-onnx test-newest benchmark publish release clean

demo: $(JAR) .venv/demo-$(if $(findstring mxnet,$(ARGS)),mxnet,pytorch)
	$(BIN)/trainbridge demo $(ARGS)

# Gradle works while pip installs. Java's tests leave a core idle for much of their time.
test:
	$(MAKE) --jobs 2 lint-java .venv/installed build/numpy-2
	$(MAKE) --jobs 3 --output-sync --assume-old lint-java test-cards test-java lint
	$(MAKE) test-python

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# All of Gradle's work that needs no Python.
lint-java: $(HAS_GRADLE)
	rm -rf build/release
	$(GRADLE) --no-daemon --console=plain $(SCRATCH_REPOSITORY) -Pstaging=build/release/maven \
		checkstyleMain checkstyleTest checkstylePrograms copyDjl publishToMavenLocal $(STAGE)

test-java: lint-java $(JAR) .venv/installed
	$(GRADLE) --no-daemon --console=plain check
	TRAINBRIDGE_PYTHON=$(CURDIR)/$(BIN)/python $(GRADLE) --no-daemon --quiet --offline \
		$(SCRATCH_REPOSITORY) --project-dir examples/gradle-project run | grep -F '[0, 1, 1, 0]'
	DJL_OFFLINE=true OPT_OUT_TRACKING=true TRAINBRIDGE_PYTHON=$(CURDIR)/$(BIN)/python $(GRADLE) --no-daemon \
		--quiet --offline $(SCRATCH_REPOSITORY) --project-dir examples/djl-project run | grep -F '[0, 1, 1, 0]'
	$(BIN)/python -m build --quiet --no-isolation --outdir build/release
	$(BIN)/python java/check_release.py build/release

# Three at a time, since many of them wait for a child, a signal or a timeout.
test-python: $(JAR) .venv/installed build/djl build/numpy-2
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder \
		-m "not long" $(ARGS)

# The GPU tests on four simulated cards, where a race fails its test.
test-cards: $(JAR) .venv/installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest --simulated-cards --numprocesses 2 --dist loadfile \
		-m "gpu and not long" $(ARGS)

test-long: $(JAR) .venv/installed build/djl build/djl-pytorch
	$(BIN)/pytest -m long $(ARGS)
	$(BIN)/pytest --simulated-cards -m "gpu and long" $(ARGS)

test-free-threaded: .tools/free-threaded/installed
	PYTHONPATH=bridge .tools/free-threaded/bin/python -m pytest $(CORE_SUITE) $(ARGS)

# The core, and the extras' use of their libraries, at the two ends of what pyproject.toml declares.
test-oldest test-newest: test-%: .tools/%/installed $(JAR)
	PYTHONPATH=bridge .tools/$*/bin/python -m pytest $(CORE_SUITE) tests/core/test_watching.py \
		tests/storage/test_files.py tests/tuning/test_study.py tests/tuning/test_space.py \
		tests/jvm/test_demo.py::test_the_demo_learns_the_digits_on_two_devices $(ARGS)

# This extra needs a later PyTorch than the core does.
test-oldest-onnx: .tools/oldest-onnx/installed
	PYTHONPATH=bridge $(<D)/bin/python -m pytest -k "not mxnet" tests/storage/test_export.py $(ARGS)

publish: $(HAS_GRADLE)
	$(GRADLE) --no-daemon --quiet publishToMavenLocal

release: .tools/release/installed $(HAS_GRADLE)
	rm -rf dist
	.tools/release/bin/python -m build --quiet --no-isolation --outdir dist
	$(GRADLE) --no-daemon --quiet -Pstaging=dist/maven $(STAGE)
	.tools/release/bin/python java/check_release.py dist

benchmark: $(JAR) .venv/installed build/djl build/djl-pytorch
	$(BIN)/python benchmarks/compare.py $(ARGS)

clean:
	rm -rf .venv .tools .gradle build dist $(JAR)

$(JAR): pyproject.toml java/build_jar.py $(shell find java/src/main -type f; find bridge -name '*.py')
	$(PYTHON) java/build_jar.py

# Installing builds the jar too, so the two take turns.
.venv/demo-%: pyproject.toml | $(JAR)
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".$(if $(filter mxnet,$*),[mxnet])"
	touch $@

.venv/installed: pyproject.toml requirements-dev.txt | $(JAR)
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --requirement requirements-dev.txt --editable .
	touch $@

# MXNet holds .venv to NumPy 1, so the tests of the default install put this before it.
build/numpy-2: | .venv/installed
	$(BIN)/pip install --quiet --no-compile --no-deps --no-warn-conflicts --target $@ $(NUMPY_2)

build/djl: | $(HAS_GRADLE)
	$(GRADLE) --no-daemon --quiet copyDjl

build/djl-pytorch: | $(HAS_GRADLE)
	$(GRADLE) --no-daemon --quiet copyDjlPytorch

# Without its dependencies, so that the system's JDK is the one that builds and tests.
.tools/gradle/bin/gradle:
	$(CONDA) --no-deps --prefix $(CURDIR)/.tools/gradle gradle=$(GRADLE_VERSION)

.tools/release/installed: requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(shell grep -E '^(build|hatchling)==' $<)
	touch $@

.tools/free-threaded/installed: requirements-dev.txt
	$(CONDA) --prefix $(CURDIR)/$(@D) python-freethreading=3.14 pip
	$(@D)/bin/pip install --quiet numpy \
		$(shell grep -E '^(filelock|hypothesis|psutil|pytest|pytest-timeout|safetensors|torch|tqdm)==' $<)
	touch $@

# uv can take the lowest version that each requirement allows.
$(foreach end,oldest oldest-onnx newest,.tools/$(end)/installed): .tools/%/installed: pyproject.toml
	rm -rf $(@D)
	$(CONDA) --prefix $(CURDIR)/$(@D) uv python=$(if $(findstring oldest,$*),3.10,3.15)
	$(@D)/bin/uv pip install --quiet --python $(@D) --only-binary :all: --requirement $< \
		$(if $(findstring onnx,$*),--extra onnx,--extra tune --extra tensorboard) \
		$(if $(findstring oldest,$*),--resolution lowest-direct)
	$(@D)/bin/uv pip install --quiet --python $(@D) \
		hypothesis psutil pytest pytest-timeout $(if $(findstring onnx,$*),onnxruntime)
	touch $@
