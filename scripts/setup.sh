#!/usr/bin/env bash
# Gets what pip cannot. `python` makes .venv; `programs` finds or installs Java and redis-server;
# `browser` and `s3` get what only the tests need.
# What lands outside PATH is linked into .venv/bin, where Freshfeed looks first.
set -euo pipefail
cd "$(dirname "$0")/.."

has() { command -v "$1" >/dev/null 2>&1; }

# provide PROGRAM APT_PACKAGES BREW_FORMULA CONDA_PACKAGE; sets $folder if the program is then not on PATH.
# APT_PACKAGES is empty where Debian has none.
provide() {
  local conda tools="$PWD/.tools/$1" sudo=""
  conda=$(command -v micromamba || command -v mamba || command -v conda || true)
  [ "$(id -u)" = 0 ] || sudo=sudo
  folder=""
  echo "Installing $1..." >&2
  if [ -n "$2" ] && has apt-get && { [ -z "$sudo" ] || { [ -z "$conda" ] && has sudo; }; }; then
    $sudo apt-get update -qq
    # shellcheck disable=SC2086  # one word per package
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $2 >/dev/null
  elif has brew; then
    brew install "$3"
    folder="$(brew --prefix "$3")/bin"
  elif [ -n "$conda" ]; then
    "$conda" create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge "$4" >/dev/null
    folder="$tools/bin"
  else
    echo "Found no apt-get, Homebrew, micromamba or conda. Install $4 and run make again." >&2
    exit 1
  fi
}

make_venv() {
  local python
  for python in ${folder:+"$folder/python3.11"} python3 python3.11 python3.12 python3.13; do
    if "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$python" -m venv .venv
      return
    fi
  done
  return 1
}

has_java() { .venv/bin/python -c 'from freshfeed.services.java import find_java; find_java()' 2>/dev/null; }
link() { [ -z "$folder" ] || ln -sf "$folder/$1" ".venv/bin/$1"; }

case "$1" in
  python)
    [ -x .venv/bin/pip ] || make_venv || {
      provide python "python3 python3-venv" python@3.11 python=3.11
      make_venv || { echo "Freshfeed needs Python 3.11 or newer. Install it and run make again." >&2; exit 1; }
    }
    ;;
  programs)
    if ! has_java; then
      # Debian 13 has no Java 17, and the default of Ubuntu 22.04 is too old.
      package=openjdk-17-jre-headless
      ! grep -qs 'trixie\|forky' /etc/os-release || package=default-jre-headless
      provide java "$package" openjdk@17 openjdk=17
      link java
    fi
    if ! has redis-server && [ ! -x .venv/bin/redis-server ]; then
      provide redis-server redis-server redis redis-server
      link redis-server
    fi
    ;;
  browser)
    if ! has chromium && [ ! -x .venv/bin/chromium ]; then
      if has apt-get && grep -qs '^ID=debian' /etc/os-release; then
        provide chromium "--no-install-recommends chromium fonts-dejavu-core" "" ""
      else  # Ubuntu has it only as a snap, and conda-forge not at all
        .venv/bin/playwright install --only-shell chromium
      fi
    fi
    ;;
  s3)
    if ! has weed && [ ! -x .venv/bin/weed ]; then
      provide weed "" seaweedfs seaweedfs
      link weed
    fi
    ;;
esac
