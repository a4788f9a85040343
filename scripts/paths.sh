#!/usr/bin/env bash
# paths.sh COMMAND...: runs it with what scripts/system.sh and scripts/programs.sh have installed.
venv=$(realpath "$(dirname "$0")/../.venv")
export PATH=$venv/system/compiler/bin:$venv/programs/bin:$PATH:$venv/system/usr/bin
for folder in "$venv"/system/{,usr/}lib/*-linux-gnu; do
  [ ! -d "$folder" ] || export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
done
exec "$@"
