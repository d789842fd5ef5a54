# lightx2v's distillation LoRAs for Wan2.2's image-to-video model, which take 4 passes in place of 80.
model_path: Wan-AI/Wan2.2-I2V-A14B-Diffusers
base_lora_path: lightx2v/Wan2.2-Distill-Loras/wan2.2_i2v_A14b_high_noise_lora_rank64_lightx2v_4step_1022.safetensors
base_lora_path_2: lightx2v/Wan2.2-Distill-Loras/wan2.2_i2v_A14b_low_noise_lora_rank64_lightx2v_4step_1022.safetensors
num_inference_steps: 4
guidance_scale: 1
scheduler: euler
flow_shift: 5
boundary_ratio: 0.9
