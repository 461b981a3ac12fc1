# The Hub webhook, as a server or as a Hugging Face Job. docs/webhook.md has the steps.
FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /source/
COPY repack /source/repack
RUN pip install --no-cache-dir "/source[serve,cluster]" \
    && useradd --create-home --uid 1000 repack \
    && install -d -o repack -m 700 /data

USER repack
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/health')"]

# The container's own addresses. `docker run -p` decides who can reach them.
CMD ["repack", "serve", "--host", "0.0.0.0"]
