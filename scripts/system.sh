#!/usr/bin/env bash
# Puts into .venv what this machine lacks of the packages that a system provides. It needs no root.
set -euo pipefail
cd "$(dirname "$0")/.."

# vLLM needs libnuma, and Mooncake all three libraries. conda-forge has no bindfs, and its
# libraries would bring many others with them, to take the place of the system's.
PACKAGES=(bindfs libibverbs1 libcurl4 libnuma1 curl openssl) # the last two for the guides
FOLDER=$PWD/.venv/system

unpack() {
  local apt=(apt-get -qq -o "Dir::State::Lists=$FOLDER/apt/lists" -o "Dir::Cache=$FOLDER/apt")
  apt+=(-o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$FOLDER"/apt/{lists,archives}/partial
  "${apt[@]}" update &&
    "${apt[@]}" install --download-only --no-upgrade --no-install-recommends "${PACKAGES[@]}" &&
    find "$FOLDER/apt" -name '*.deb' -print0 | xargs -0 -I{} dpkg-deb --extract {} "$FOLDER" &&
    rm -r "$FOLDER/apt"
}

rm -rf "$FOLDER"
mkdir -p "$FOLDER"
dpkg --status "${PACKAGES[@]}" >/dev/null 2>&1 || { command -v apt-get >/dev/null && unpack; } ||
  echo "Cannot get these by apt, so install those that are missing yourself: ${PACKAGES[*]}" >&2

# Both engines compile C++ at first use, and SGLang's includes OpenSSL.
if ! echo '#include <openssl/sha.h>' | c++ -E -x c++ - >/dev/null 2>&1; then
  echo "Installing a C++ compiler and OpenSSL's headers into .venv/system/compiler ..."
  scripts/conda.sh "$FOLDER/compiler" gxx=14 conda-gcc-specs openssl
  # What it compiles needs its own C++ library, which may be newer than the system's.
  libraries=$FOLDER/usr/lib/$(uname -m)-linux-gnu
  mkdir -p "$libraries"
  ln -s "$FOLDER"/compiler/lib/libstdc++.so.6 "$libraries"
fi
