# A server and its workers, training the demo:
#
#   docker compose up --build --scale worker=3 --exit-code-from server

x-machine: &machine
  build:
    context: .
    args: [BASE_IMAGE, TORCH_INDEX]
  init: true
  environment:
    # For a script that uses join(). Without one, the server makes one up for as long as its volumes last.
    PARAMSERVER_TOKEN: ${PARAMSERVER_TOKEN:-}
    # Every container sees all the host's cores, and would otherwise start a thread for each.
    OMP_NUM_THREADS: 1
    PARAMSERVER_KEY_FILE: /private/key

services:
  server:
    <<: *machine
    # Workers get its KEY, and never see its private key.
    volumes: ["private:/private", "trust:/trust"]
    command:
      - sh
      - -c
      - |
        set -e
        [ -s /trust/token ] || python -c 'import secrets; print(secrets.token_hex(16))' >/trust/token
        paramserver key >/trust/key
        read -r token </trust/token
        PARAMSERVER_TOKEN=$${PARAMSERVER_TOKEN:-$$token} exec paramserver server --min-workers ${MIN_WORKERS:-1} train.py

  worker:
    <<: *machine
    depends_on: [server]
    volumes: ["trust:/trust:ro"]
    deploy:
      replicas: 2
    # --exit-code-from stops the cluster when any container exits, and workers finish before the server has
    # evaluated and saved. So a finished worker stays until the server's name has left the network. One that failed
    # stays for up to 30 s, since a failing server takes its workers with it, and its status is the one that counts.
    command:
      - sh
      - -c
      - |
        until read -r key 2>/dev/null </trust/key || ! getent hosts server >/dev/null; do sleep 1; done
        if grep -Eq 'paramserver(\.| import .*)parallel' train.py; then
          PARAMSERVER_TRUST=$$key paramserver worker --server server --threads 1 --once
        else
          read -r token </trust/token
          PARAMSERVER_TOKEN=$${PARAMSERVER_TOKEN:-$$token} paramserver worker --server server --threads 1 train.py
        fi
        status=$$? waited=0
        while getent hosts server >/dev/null && { [ $$status = 0 ] || [ $$waited -lt 30 ]; }; do
          sleep 1
          waited=$$((waited + 1))
        done
        exit $$status

volumes:
  private:
  trust:

networks:
  default:
    internal: true
