# Bakes the image and runs the scenarios on it. Set the variable NODEKILN_SOURCE to the address of
# nodekiln's git repository. The runner's containers must be privileged, for the bake's sandbox.
e2e:
  image: rust:1-trixie
  timeout: 2h
  script:
    - cargo install --locked --git "${NODEKILN_SOURCE:?set this variable}" nodekiln
    - nodekiln validate node.toml cluster.toml scenarios/*.toml
    - nodekiln e2e --strict --out evidence --junit junit.xml
  artifacts:
    when: always
    paths: [evidence]
    reports:
      junit: junit.xml
