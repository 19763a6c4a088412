# For rattler-build; tools/package runs it. The pins are those of environments/.
#
#   RANKHERD_FLAVOUR   cpu, or cuda
#   RANKHERD_GIT_URL   A repository to build. Unset: the checkout that this file is in
#   RANKHERD_GIT_REV   Its commit, branch or tag
context:
  flavour: ${{ env.get("RANKHERD_FLAVOUR", default="cpu") }}
  git_url: ${{ env.get("RANKHERD_GIT_URL", default="") }}

package:
  name: rankherd
  version: 0.1.0

source:
  - if: git_url == ""
    then:
      path: ../..
    else:
      git: ${{ git_url }}
      rev: ${{ env.get("RANKHERD_GIT_REV", default="HEAD") }}

build:
  number: 0
  string: ${{ flavour }}_${{ hash }}
  script:
    env:
      # For a copy of a checkout, which has no history.
      RANKHERD_COMMIT: ${{ env.get("RANKHERD_COMMIT", default="") }}
      CMAKE_CXX_COMPILER_LAUNCHER: ${{ env.get("CMAKE_CXX_COMPILER_LAUNCHER", default="") }}
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}
      JOBS: ${{ env.get("CMAKE_BUILD_PARALLEL_LEVEL", default="2") }}
      CUDA: ${{ "ON" if flavour == "cuda" else "OFF" }}
    content:
      - >-
        cmake -S . -B package-build -G Ninja $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release
        "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG" -DCMAKE_INSTALL_PREFIX=$PREFIX
        -DCMAKE_PREFIX_PATH=$PREFIX -DPython_EXECUTABLE=$PREFIX/bin/python -DRANKHERD_TESTS=OFF
        -DRANKHERD_SITE_PACKAGES=$SP_DIR
        -DRANKHERD_CUDA=$CUDA -DCUDAToolkit_ROOT=$PREFIX/targets/x86_64-linux
      - cmake --build package-build --parallel $JOBS
      - cmake --install package-build
  # The programs find their files relative to themselves.
  prefix_detection:
    ignore_binary_files: true

requirements:
  build:
    - gxx_linux-64 14.*
    - cmake 4.*
    - ninja 1.13.*
    - git
  host:
    - glog 0.7.*
    - yaml-cpp 0.8.*
    - nlohmann_json 3.12.*
    - cli11 2.*
    - cpp-httplib 0.43.*
    - openssl 3.*
    - libsqlite 3.*
    - prometheus-cpp 1.3.*
    - python 3.13.*
    - nanobind 2.12.*
    - re2
    - if: flavour == "cuda"
      then:
        - libtorch 2.10.0.* cuda130_mkl*
        - libgrpc 1.78.*
        - libprotobuf 6.33.*
        - libabseil 20260107.*
        - ucc 1.7.*
        - nccl 2.29.*
        - cuda-version 13.0.*
        - cuda-nvcc
        - cuda-cudart-dev
        - cuda-libraries-dev
        - cuda-nvtx-dev
      else:
        - libtorch 2.14.1.* cpu_mkl*
        - libgrpc 1.82.*
        - libprotobuf 7.35.*
        - libabseil 20260526.*
        - ucc 1.8.*
  run:
    - ${{ pin_compatible("libtorch", exact=True) }}
    - ${{ pin_compatible("ucc", upper_bound="x.x") }}
    # The public headers include it.
    - nlohmann_json 3.12.*
    - python 3.13.*
    - numpy 2.*
    - if: flavour == "cpu"
      then: pytorch 2.14.1.* cpu_mkl*
    - tokenizers 0.22.*
    - jinja2 3.1.*
    - huggingface_hub 1.*
    - pillow 12.*
    - pyarrow-core >=24,<26
    - libparquet
    - transformers 5.9.*
    - jmespath
    - aiohttp 3.*
    - aiohttp >=3.14
    - pydantic 2.*

tests:
  - script:
      - rankherd --version
      - rankherd init
      - python -c "import rankherd; rankherd.Training"

about:
  summary: An actor framework in C++ for reinforcement learning on language models
  license: Apache-2.0
  license_file: LICENSE
