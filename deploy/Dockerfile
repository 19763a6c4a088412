# From the root of a checkout: docker build -f deploy/Dockerfile --build-arg FLAVOUR=cuda -t rankherd .
FROM debian:12-slim
ARG FLAVOUR=cpu

# libibverbs is for NCCL over InfiniBand or RoCE.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates curl ibverbs-providers tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 1000 rankherd \
 && install -d -o rankherd /opt/rankherd /var/cache/rankherd /var/lib/rankherd /shared

USER 1000
ENV PATH=/opt/rankherd:$PATH RANKHERD_CACHE=/var/cache/rankherd RANKHERD_FLAVOUR=$FLAVOUR \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --chown=rankherd . /opt/rankherd
RUN /opt/rankherd/tools/build && rm -rf /var/cache/rankherd/ccache /var/cache/rankherd/mamba/pkgs

WORKDIR /shared
EXPOSE 7470 7471
# tini reaps the descendants of workers, which fall to process 1.
ENTRYPOINT ["tini", "--", "rankherd"]
CMD ["--help"]
