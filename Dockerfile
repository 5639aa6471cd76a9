# A CPU image of the server, with its model and compiled code inside. See "In a container" in docs/deployment.md.
# This file has never been built.
FROM python:3.11-slim

# The compiler stays in the image, because a machine with another processor has to build again.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch would bring several gigabytes of CUDA libraries.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu 'torch>=2.11'
COPY . /opt/omnirun
RUN pip install --no-cache-dir '/opt/omnirun[serve]'

RUN useradd --create-home --uid 1000 omnirun
USER 1000
WORKDIR /home/omnirun
# A volume takes the owner of the folder that it is mounted on, so these must exist.
RUN mkdir -p -m 700 .cache/omnirun .local/share/omnirun/voices

# Warming up and serving share these settings, so that the server finds what was built. Spaces separate them.
ARG SETTINGS="+runner=ar_mtp"
ENV SETTINGS=$SETTINGS
RUN set -f && omnirun $SETTINGS task=warm_up

EXPOSE 8000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
# The server listens on every interface of the container, so it starts only with OMNIRUN_API_KEY or
# server.allow_anyone=true.
# With exec, the server itself gets SIGTERM, and drains. Arguments after the image's name are further settings.
ENTRYPOINT ["sh", "-fc", "exec omnirun $SETTINGS task=serve server.host=0.0.0.0 \"$@\"", "omnirun"]
