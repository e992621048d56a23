#!/usr/bin/env bash
# Build a virtual environment whose Python is Debian's or Ubuntu's for arm64, run by qemu-user.
# Needs no root, and changes nothing outside FOLDER.
# Usage: emulate_arm64.sh FOLDER PYTHON_WITH_UV plain|sdot|smmla
set -euo pipefail

# The processors are those of a Raspberry Pi 4, of Graviton2 and Ampere Altra, and one too new for LLVM to know.
features='fp asimd aes pmull sha1 sha2 crc32 cpuid'
newer='atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp'
case $3 in
plain) cpu=cortex-a72 part=0xd08 ;;
sdot) cpu=neoverse-n1 part=0xd0c features+=" $newer" ;;
smmla) cpu=max,sve=off,sme=off,pauth=off part=0xfff features+=" $newer i8mm" ;;
*) echo "Give plain, sdot or smmla as the processor." >&2; exit 1 ;;
esac

qemu=$(command -v qemu-aarch64-static || command -v qemu-aarch64) ||
    { echo "qemu-aarch64 was not found. Install it: sudo apt install qemu-user-static" >&2; exit 1; }
mkdir -p "$1"
folder=$(realpath "$1") python=$2
root=$folder/root

mkdir -p "$folder"/{bin,apt/lists/partial,apt/archives/partial} "$root/proc"
touch "$folder/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends --yes python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# LLVM and torch read this file, and would otherwise get the host's.
for ((core = 0; core < $(nproc --all); core++)); do
    printf '%s\t: %s\n' processor "$core" Features "$features" \
        'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x3 'CPU part' "$part" 'CPU revision' 1
    echo
done >"$root/proc/cpuinfo"

# Makes $1 a script that emulates $2 under its own name, so that children are emulated without binfmt_misc.
wrap() {
    rm -f "$1" # It may be a hard link into uv's cache.
    printf '#!/usr/bin/env bash\nexec %q -cpu %q -L %q -0 %q %q "$@"\n' "$qemu" "$cpu" "$root" "$1" "$2" >"$1"
    chmod +x "$1"
}

printf 'home = %s\ninclude-system-site-packages = false\n' "$root/usr/bin" >"$folder/pyvenv.cfg"
wrap "$folder/bin/python" "$root/usr/bin/python3"
version=$("$folder/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
packages=$folder/lib/python$version/site-packages
"$python" -m uv pip install --python-platform aarch64-manylinux_2_31 --python-version "$version" --target "$packages" \
    --no-python-downloads --constraint constraints.txt --reinstall-package hivemind \
    --editable . httpx hypothesis pytest-asyncio pytest-timeout

daemon=$packages/hivemind/hivemind_cli/p2pd
install "$daemon" "$root/usr/bin/p2pd"
wrap "$daemon" "$root/usr/bin/p2pd"
