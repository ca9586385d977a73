# vLLM with expertd, for the chart's `vllm` mode. Its context is the folder that has the wheel:
#   docker build -f deploy/vllm.Dockerfile -t vllm-expertd:0.1.0 dist
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0

FROM ${VLLM_IMAGE}
COPY expertd-*.whl /tmp/
RUN python3 -m pip install --no-cache-dir /tmp/expertd-*.whl && rm /tmp/expertd-*.whl
ENTRYPOINT ["expertd-serve"]
