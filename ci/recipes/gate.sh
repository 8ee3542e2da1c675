#!/usr/bin/env bash
# Runs a workload from a base commit and from the working tree in turns, and checks the change
# against the base commit's limits. The exit code is that of `stormgauge gate`.
# usage: gate.sh WORKLOAD BASE_COMMIT [FLAG FOR `stormgauge run`]...
# Run it from the top of the repository. These variables are optional:
#   STORMGAUGE_BUDGET       Run until the limits are decided, for at most this long, such as 15m.
#                           Without it, both sides get the workload's own number of repeats.
#   STORMGAUGE_OUT          The folder for the results. The default is stormgauge-results.
#   STORMGAUGE_SIGNING_KEY  A private SSH key to sign the runs with.
#   STORMGAUGE_SOURCE       A checkout of stormgauge to build and use, in place of the one on the PATH.
#   GITHUB_STEP_SUMMARY     A file to add the verdict to. GitHub Actions sets it.
set -euo pipefail
workload=${1:?name the workload} base=${2:?name the base commit}
shift 2
out=${STORMGAUGE_OUT:-stormgauge-results}
summary=${GITHUB_STEP_SUMMARY:-/dev/null}
# Hide the signing key from the build, and from any server or judge that the workload starts.
key=${STORMGAUGE_SIGNING_KEY:-}
unset STORMGAUGE_SIGNING_KEY

scratch=$(mktemp -d)
# shellcheck disable=SC2329 # The trap below calls it.
finish() {
  local code=$?
  if [[ -f $scratch/gate.md ]]; then
    cat "$scratch/gate.md" >>"$summary"
  else
    echo "**stormgauge gave no verdict, and exited $code.** The job's log says why." >>"$summary"
  fi
  rm -rf "$scratch"
}
trap finish EXIT

if [[ -e $out/baseline || -e $out/candidate ]]; then
  echo "error: $out holds the runs of an earlier change; remove it, or set STORMGAUGE_OUT" >&2
  exit 2
fi

if [[ -n ${STORMGAUGE_SOURCE:-} ]]; then
  # The build is kept, so that a runner which stays builds each version only once.
  tools=${RUNNER_TOOL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}}/stormgauge-build
  cargo install --quiet --locked --path "$STORMGAUGE_SOURCE" --root "$tools" --target-dir "$tools/target"
  PATH=$tools/bin:$PATH
fi

mkdir "$scratch/base"
git archive "$base" | tar -x -C "$scratch/base"
if [[ ! -f $scratch/base/$workload ]]; then
  echo "error: $base has no $workload, so there is no baseline; merge the workload first" >&2
  exit 2
fi
# Each arm is named after its workload file, so these files give the arms their names.
echo "extend = 'base/$workload'" >"$scratch/baseline.toml"
echo "extend = '$PWD/$workload'" >"$scratch/candidate.toml"

[[ -z ${STORMGAUGE_BUDGET:-} ]] || set -- --until-decided --budget "$STORMGAUGE_BUDGET" "$@"
code=0
stormgauge run "$scratch"/{baseline,candidate}.toml --out "$out" "$@" || code=$?
# Exit codes 1 and 3 are verdicts, which the gate gives again below.
[[ $code == [013] && -f $out/candidate/run.json ]] || exit $((code ? code : 2))
if [[ -n $key ]]; then
  STORMGAUGE_SIGNING_KEY=$key stormgauge sign "$out"/{baseline,candidate} --key-env STORMGAUGE_SIGNING_KEY
fi
# Exit code 3 means that the runs cannot be compared. The page is still written, and the gate then
# reports the reason.
stormgauge compare "$out"/{baseline,candidate} --format html >"$out/comparison.html" || [[ $? == 3 ]]
code=0
stormgauge gate "$out/candidate" --baseline "$out/baseline" --junit "$out/junit.xml" --markdown "$scratch/gate.md" || code=$?
[[ ! -f $scratch/gate.md ]] || cp "$scratch/gate.md" "$out"
exit "$code"
