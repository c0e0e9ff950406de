# Each record names an image, relative to its input file.
input:
  path: data/pictures.jsonl
  media_paths: [data/images]
model: HuggingFaceTB/SmolVLM-256M-Instruct
request:
  image_field: picture
  prompt: What colour is this image? Answer with one word.
  params: {temperature: 0, max_tokens: 4}
engine:
  args:
    max_model_len: 1024
    limit_mm_per_prompt: {image: 1}
    mm_processor_kwargs: {do_image_splitting: false}
output: ../out/images
