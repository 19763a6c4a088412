# A controller and two CPU agents on one machine.
#
#   export RANKHERD_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build --detach
#   docker compose -f deploy/compose.yaml run --rm client submit /opt/rankherd/examples/offline.yaml --wait
#
# There is no TLS: the network is Compose's own, and only this machine's loopback leads into it.
name: rankherd

x-rankherd: &rankherd
  image: rankherd
  pull_policy: never
  environment:
    RANKHERD_TOKEN: ${RANKHERD_TOKEN:?set it to a long random text}
    RANKHERD_CONTROLLER: controller:7470
  volumes: ["shared:/shared"]

services:
  controller:
    <<: *rankherd
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [controller, "--listen=0.0.0.0:7470", "--dashboard=0.0.0.0:7471", --state=/var/lib/rankherd, --insecure]
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7471:7471"]
    volumes: ["shared:/shared", "state:/var/lib/rankherd"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:7471/healthz"]

  agent:
    <<: *rankherd
    command: [agent, --slots=2, --insecure]
    depends_on: [controller]
    shm_size: 2g
    restart: unless-stopped
    deploy:
      replicas: 2

  client:
    <<: *rankherd
    command: [status]
    profiles: [client]

volumes:
  shared:
  state:
