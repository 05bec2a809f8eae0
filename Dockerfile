FROM python:3.12-slim

RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir /source
RUN useradd --create-home --uid 1000 vlm && install --directory --owner vlm --group vlm /data

USER 1000:1000
# Downloads go in the volume too, so that a new container does not fetch them again.
ENV VLM_HOME=/data HF_HOME=/data/huggingface
VOLUME /data
EXPOSE 8000

# The first start downloads and converts the model.
HEALTHCHECK --start-period=15m \
    CMD ["python", "-c", "import socket; socket.create_connection(('127.0.0.1', 8000), 5)"]
ENTRYPOINT ["vlm", "serve", "--host", "0.0.0.0"]
