# Installs the programs that the tests start, from Debian, conda-forge and npm, and puts them on
# PATH. The other scripts here source it. What is installed already is left alone.

tools="${XDG_CACHE_HOME:-$HOME/.cache}/result-backends"
mkdir -p "$tools/bin"
export CI=true PATH="$tools/bin:$PATH"

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# from_debian PACKAGE...
from_debian() {
  local package
  for package; do
    if [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
      as_root apt-get update -qq
      as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
      return
    fi
  done
}

# unpacked_from_debian PACKAGE PROGRAM...: links the programs of a package that needs no others.
# Installing it would start its server.
unpacked_from_debian() {
  local folder="$tools/$1" program
  if [ ! -x "$folder/usr/bin/$2" ]; then
    mkdir -p "$folder"
    as_root apt-get update -qq
    (cd "$folder" && apt-get download -qq "$1" && dpkg-deb -x ./*.deb . && rm ./*.deb)
  fi
  for program in "${@:2}"; do ln -sf "$folder/usr/bin/$program" "$tools/bin/$program"; done
}

# from_conda NAME PACKAGE PROGRAM: links the package's program as NAME, unless NAME runs already.
from_conda() {
  "$1" --version >/dev/null 2>&1 && return
  [ -x "$tools/$1/bin/$3" ] || micromamba create -y -q -p "$tools/$1" -c conda-forge "$2"
  ln -sf "$tools/$1/bin/$3" "$tools/bin/$1"
  hash -r
}

# from_npm NAME PACKAGE
from_npm() {
  command -v "$1" >/dev/null && return
  npm install --silent --prefix "$tools/$1" "$2"
  ln -sf "$tools/$1/node_modules/.bin/$1" "$tools/bin/$1"
}
