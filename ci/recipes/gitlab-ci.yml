# Add this job to .gitlab-ci.yml, and copy gate.sh to ci/. The runner needs stormgauge on its PATH.
# To sign the runs, set STORMGAUGE_SIGNING_KEY in the project's variables.
stormgauge:
  tags: [gpu]
  # Run one job at a time, because concurrent runs would distort each other's results.
  resource_group: stormgauge
  timeout: 1h
  rules:
    # A workload can start programs, so merge requests from forks must not run on your runner.
    - if: $CI_PIPELINE_SOURCE == "merge_request_event" && $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_MERGE_REQUEST_PROJECT_ID
      changes: ["workloads/**/*", "pinned/**/*"]
  variables:
    # The base commit must be in the clone.
    GIT_DEPTH: "0"
    # The two sides take turns until the limits are decided, for at most this long.
    STORMGAUGE_BUDGET: 15m
  script:
    # A merged-results pipeline also holds the target branch's newer commits, so its baseline must too.
    - ci/gate.sh workloads/latency-gate.toml "${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}"
  artifacts:
    when: always
    paths: [stormgauge-results]
    reports:
      junit: stormgauge-results/junit.xml
