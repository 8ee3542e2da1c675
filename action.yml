name: stormgauge gate
description: Load-tests a model server before and after a change, and fails the job unless its limits hold.

inputs:
  workload:
    description: The workload file, from the top of the repository. The base commit's limits are the ones used.
    required: true
  base:
    description: The commit to compare with. The default is the target branch of a pull request, with fetch-depth 2.
    default: HEAD^1
  budget:
    description: The most time to spend before the result is inconclusive. If it is empty, the workload's own repeats are run.
    default: 15m
  signing-key:
    description: A private SSH key to sign the two runs with.
    default: ""
  install:
    description: Whether to build this version of stormgauge, which needs Rust. With false, the one on the PATH is used.
    default: "true"
  out:
    description: The folder for the runs, comparison.html, gate.md and junit.xml.
    default: stormgauge-results

runs:
  using: composite
  steps:
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/ci/recipes/gate.sh" "$WORKLOAD" "$BASE"'
      env:
        WORKLOAD: ${{ inputs.workload }}
        BASE: ${{ inputs.base }}
        STORMGAUGE_BUDGET: ${{ inputs.budget }}
        STORMGAUGE_SIGNING_KEY: ${{ inputs.signing-key }}
        STORMGAUGE_SOURCE: ${{ inputs.install == 'true' && github.action_path || '' }}
        STORMGAUGE_OUT: ${{ inputs.out }}
