# Sourced by scripts/ptcap and scripts/test. Everything that it prints goes to standard error.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# need PACKAGE=THING...: installs the Debian package of each missing THING, a command or a file.
# Where it cannot, it names them and fails.
need() {
    local pair thing missing=() as_root=()
    for pair in "$@"; do
        thing=${pair#*=}
        command -v "$thing" >/dev/null || [[ $thing == /* && -e $thing ]] || missing+=("${pair%%=*}")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    if command -v apt-get >/dev/null && { ((EUID == 0)) || command -v sudo >/dev/null; }; then
        echo "Installing ${missing[*]}" >&2
        local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq) failed=()
        "${apt[@]}" update >&2 || true
        "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null && return 0
        for thing in "${missing[@]}"; do # this release may lack just one of them
            "${apt[@]}" install -y --no-install-recommends "$thing" >/dev/null || failed+=("$thing")
        done
        ((${#failed[@]})) || return 0
        missing=("${failed[@]}")
    fi
    echo "Missing, by their Debian package names: ${missing[*]}" >&2
    return 1
}

# make_venv DIRECTORY: with $PYTHON, or else the first Python that is 3.11 or newer.
make_venv() {
    local python headers
    [[ -n ${PYTHON-} ]] || need python3=python3
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11} ""; do
        [[ -n $python ]] || { echo "ptcap needs Python 3.11 or newer; name one in PYTHON" >&2 && return 1; }
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    need gcc=cc libc6-dev=/usr/include/stdio.h "python3-dev=$headers/Python.h"
    "$python" -c 'import ensurepip' 2>/dev/null || need python3-venv=ensurepip
    "$python" -m venv "$1" >&2
}

# install_checkout [EXTRA]: into .venv, unless its dependencies and C code are as they were.
install_checkout() {
    local stamp=$root/.venv/installed${1:+-$1} state
    state=$(cd "$root" && find capture reader src -name '*.[chSs]' | LC_ALL=C sort |
        xargs cat pyproject.toml setup.py | cksum)
    [[ -f $stamp && $(<"$stamp") == "$state" ]] && return
    echo "Setting up ptcap in .venv" >&2
    [[ -x $root/.venv/bin/pip ]] || make_venv "$root/.venv"
    "$root/.venv/bin/python" -m pip install --quiet --editable "$root${1:+[$1]}" >&2 </dev/null
    echo "$state" | tee "$stamp" >"$root/.venv/installed"
}
