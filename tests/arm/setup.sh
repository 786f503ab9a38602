#!/usr/bin/env bash
# Usage: setup.sh FOLDER. Makes FOLDER/python, an aarch64 Python under QEMU with Spirula's packages.
# It needs Debian's apt and no root, and installs nothing outside the folder.
set -euo pipefail
command -v apt-get > /dev/null || { echo "This needs Debian's apt. On ARM itself, run make test."; exit 2; }
project=$(cd "$(dirname "$0")/../.." && pwd)
python=$(realpath -s "$(command -v "${PYTHON:-python3}")")
mkdir -p "$1" && cd "$1"

# Unpacks Debian's packages for one architecture, with all that they depend on, into a folder.
unpack() {
    local architecture=$1 state=$PWD/apt/$1 target=$2
    shift 2
    mkdir -p "$state"/{lists,archives}/partial && touch "$state/status"
    local apt=(
        apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
    )
    "${apt[@]}" update || true  # a source that lacks this architecture does no harm
    "${apt[@]}" install --download-only --no-install-recommends -y "$@"
    for package in "$state"/archives/*.deb; do dpkg-deb -x "$package" "$target"; done
}

if [ ! -e python ]; then
    unpack "$(dpkg --print-architecture)" qemu qemu-user-static
    unpack arm64 root python3 libstdc++6 libgomp1
    [ -e root/lib ] || ln -s usr/lib root/lib  # newer releases keep everything under usr

    # LLVM and torch learn the processor from this file, and QEMU would show them the host's.
    mkdir -p root/proc
    for core in $(seq 0 $(($(nproc --all) - 1))); do
        printf '%s\t: %s\n' processor "$core" \
            Features "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp" \
            "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0b \
            "CPU revision" 1
        echo
    done > root/proc/cpuinfo

    # With -0, sys.executable is this script, so the tests' subprocesses are emulated too.
    cat > python <<'END'
#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONHOME="$here/root/usr" PYTHONUSERBASE="$here/packages"
export SPIRULA_CACHE_DIR="$here/kernels"
exec "$here/qemu/usr/bin/qemu-aarch64-static" -cpu cortex-a76 -L "$here/root" -0 "$here/python" \
    "$here/root/usr/bin/python3" "$@"
END
    chmod +x python
fi

version=$(./python -c 'import sysconfig; print(sysconfig.get_python_version())')
"$python" - "$project/pyproject.toml" > requirements.txt <<'END'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    needed = tomllib.load(file)["project"]["dependencies"]
print(*needed, "hypothesis", "pytest", "pytest-xdist", sep="\n")
END

# The wheels take gigabytes, so they are installed again only when the requirements change.
wanted=$(cat requirements.txt "$project/constraints.txt" | cksum)
if [ "$wanted" != "$(cat installed 2>/dev/null)" ]; then
    rm -rf installed packages
    platforms=(--platform=manylinux2014_aarch64 --platform=manylinux_2_{17..36}_aarch64)
    "$python" -m pip install -q -r requirements.txt -c "$project/constraints.txt" \
        --only-binary :all: --python-version "$version" --no-warn-conflicts --no-compile \
        "${platforms[@]}" --target "$(./python -c 'import site; print(site.getusersitepackages())')"
    echo "$wanted" > installed
fi
